//! What the stored forms of snapshots and of models share: little-endian fields, then a checksum.

use arrayvec::ArrayVec;

const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC);

/// Why bytes are not a whole encoding.
pub(crate) struct Damaged(pub &'static str);

/// Builds an encoding. `N` must leave room for the longest.
pub(crate) struct Writer<'a, const N: usize>(pub &'a mut ArrayVec<u8, N>);

impl<const N: usize> Writer<'_, N> {
    #[inline(always)]
    pub fn put(&mut self, field: &[u8]) {
        let _ = self.0.try_extend_from_slice(field);
    }

    /// Ends it with its checksum.
    #[inline(always)]
    pub fn seal(mut self) {
        self.put(&CRC.checksum(self.0).to_le_bytes());
    }
}

/// The part of an encoding that has not been read yet.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl Reader<'_> {
    #[inline]
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N], Damaged> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Damaged("it is cut short"))?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Damaged> {
        self.take().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Damaged> {
        self.take().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Damaged> {
        self.take().map(u64::from_le_bytes)
    }
}

/// Checks that a whole encoding ends with the checksum of the rest.
pub(crate) fn require_sealed(bytes: &[u8]) -> Result<(), Damaged> {
    match bytes.split_last_chunk() {
        Some((body, sum)) if CRC.checksum(body).to_le_bytes() == *sum => Ok(()),
        _ => Err(Damaged("its checksum is wrong")),
    }
}
