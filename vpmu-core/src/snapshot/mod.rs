//! A vCPU's saved state as a plain value, and its encoding as bytes.

mod registers;

use arrayvec::ArrayVec;

pub(crate) use registers::MAX_BESIDE_SECTIONS;
pub use registers::{SavedRegister, SavedRegisters, Section};

use crate::encoding::{Damaged, Reader, Writer, require_sealed};
use crate::error::{Fault, Misuse, Unfit};
use crate::list::bounded_list;
use crate::register::Register;

const MAGIC: [u8; 4] = *b"VPMU";
/// The format that brought in the sections.
const FIRST_WITH_SECTIONS: u16 = 2;
const INTERRUPT_PENDING: u8 = 1 << 0;
const HAS_GLOBAL_CONTROL: u8 = 1 << 1;

/// What a guest can observe of one vCPU's PMU, and no more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The format's version: 2 if there are sections, and otherwise 1.
    pub format: u16,
    /// The PMU family's tag.
    pub family: [u8; 4],
    /// The architecture version that the guest was shown.
    pub version: u8,
    /// Bits in a general counter.
    pub general_width: u8,
    /// Bits in a fixed counter.
    pub fixed_width: u8,
    /// The family's feature bits that the guest was shown.
    pub features: u32,
    /// An overflow interrupt has not been delivered yet.
    pub interrupt_pending: bool,
    /// The global control, if the guest has one.
    pub global_control: Option<u64>,
    /// The overflow status. On NetBurst, the counters whose interrupt is asserted.
    pub status: u64,
    /// Every count, at full width, every control, and the sections.
    pub registers: SavedRegisters,
}

bounded_list! {
    /// A [`Snapshot`] as bytes.
    SnapshotBytes[u8; Snapshot::MAX_BYTES]
}

/// Why a snapshot was refused. The vCPU is untouched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RestoreError {
    /// It is not a snapshot, or not a whole one.
    #[error("the snapshot is damaged: {0}")]
    Damaged(&'static str),
    /// A later release wrote it.
    #[error("the snapshot has format {0}; this release reads formats 1 to {known}", known = Snapshot::FORMAT)]
    UnknownFormat(u16),
    /// It is of a PMU that this vCPU's model does not contain.
    #[error("the snapshot's PMU does not fit this vCPU: {0}")]
    Unfit(Unfit),
    /// It has a register that this vCPU's model lacks.
    #[error("the snapshot has register {0:?}, which this vCPU lacks")]
    NoSuchRegister(Register),
    /// It has a value that the guest could not have written.
    #[error("the snapshot has a forbidden value: {0}")]
    Forbidden(#[from] Fault),
    /// The vCPU is loaded.
    #[error(transparent)]
    Misuse(#[from] Misuse),
}

impl From<Damaged> for RestoreError {
    fn from(Damaged(how): Damaged) -> Self {
        Self::Damaged(how)
    }
}

impl Snapshot {
    /// The newest format. A guest that is shown no facility has no use for it, and writes format 1.
    pub const FORMAT: u16 = 2;
    /// The length of the longest encoding.
    pub const MAX_BYTES: usize = 44 + 12 * MAX_BESIDE_SECTIONS + 8 * registers::MAX_WORDS;

    pub(crate) const fn format_of(has_sections: bool) -> u16 {
        if has_sections { FIRST_WITH_SECTIONS } else { 1 }
    }

    pub(crate) fn check_format(&self) -> Result<(), RestoreError> {
        require_known(self.format)?;
        let agrees = self.format == Self::format_of(!self.registers.words().is_empty());
        agrees
            .then_some(())
            .ok_or(RestoreError::Damaged("its format does not go with its sections"))
    }

    /// The encoding, which every later release can read. `docs/migration.md` has its layout.
    pub fn to_bytes(&self) -> SnapshotBytes {
        let mut bytes = ArrayVec::new();
        let mut writer = Writer(&mut bytes);
        let pending = if self.interrupt_pending { INTERRUPT_PENDING } else { 0 };
        let flags = pending | self.global_control.map_or(0, |_| HAS_GLOBAL_CONTROL);
        writer.put(&MAGIC);
        writer.put(&self.format.to_le_bytes());
        writer.put(&(self.registers.len() as u16).to_le_bytes());
        writer.put(&self.family);
        writer.put(&[self.version, self.general_width, self.fixed_width, flags]);
        writer.put(&self.features.to_le_bytes());
        writer.put(&self.global_control.unwrap_or(0).to_le_bytes());
        writer.put(&self.status.to_le_bytes());
        for SavedRegister { register, value } in &self.registers {
            writer.put(&register.0.to_le_bytes());
            writer.put(&value.to_le_bytes());
        }
        if self.format >= FIRST_WITH_SECTIONS {
            writer.put(&(self.registers.words().len() as u32).to_le_bytes());
            self.registers.words().iter().for_each(|word| writer.put(&word.to_le_bytes()));
        }
        writer.seal();
        SnapshotBytes(bytes)
    }

    /// Decodes exactly one snapshot. [`Vcpu::restore`](crate::Vcpu::restore) checks its values.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, RestoreError> {
        let mut reader = Reader(bytes);
        if reader.take()? != MAGIC {
            return Err(RestoreError::Damaged("it does not start with VPMU"));
        }
        let format = reader.u16()?;
        require_known(format)?;
        let count = reader.u16()?;
        let family = reader.take()?;
        let [version, general_width, fixed_width, flags] = reader.take()?;
        let features = reader.u32()?;
        let global_control = reader.u64()?;
        let status = reader.u64()?;
        let has_sections = format >= FIRST_WITH_SECTIONS;
        let mut registers = SavedRegisters::new(has_sections);
        for _ in 0..count {
            let register = Register(reader.u32()?);
            let value = reader.u64()?;
            registers.try_push(SavedRegister { register, value })?;
        }
        let words = if has_sections { reader.u32()? } else { 0 };
        for _ in 0..words {
            registers.try_push_word(reader.u64()?)?;
        }

        let _checksum = reader.u32()?;
        if !reader.0.is_empty() {
            return Err(RestoreError::Damaged("more bytes follow its end"));
        }
        require_sealed(bytes)?;
        if flags & !(INTERRUPT_PENDING | HAS_GLOBAL_CONTROL) != 0 {
            return Err(RestoreError::Damaged("it has unknown flags"));
        }
        Ok(Self {
            format,
            family,
            version,
            general_width,
            fixed_width,
            features,
            interrupt_pending: flags & INTERRUPT_PENDING != 0,
            global_control: (flags & HAS_GLOBAL_CONTROL != 0).then_some(global_control),
            status,
            registers,
        })
    }
}

fn require_known(format: u16) -> Result<(), RestoreError> {
    (1..=Snapshot::FORMAT)
        .contains(&format)
        .then_some(())
        .ok_or(RestoreError::UnknownFormat(format))
}
