//! Scheduling: putting a vCPU on a CPU, and taking it off.

use core::ops::Deref;

use super::{OnCpu, Storage, Vcpu};
use crate::cpu::Cpu;
use crate::domain::Domain;
use crate::error::Misuse;
use crate::hardware::Hardware;

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// Puts this vCPU on `cpu`, writing only the registers that must change.
    ///
    /// Every vCPU needs this, even one without a PMU: it is also what keeps the last one's
    /// counters from counting, or from being read.
    #[inline]
    pub fn load(&mut self, cpu: &Cpu, hardware: &mut impl Hardware) -> Result<(), Misuse> {
        self.shell.require_saved()?;
        cpu.require_idle(hardware)?;
        let mut this = self.unchecked_on(cpu, hardware);
        if this.cx.shell.loads_quickly_on(cpu) {
            this.counters.load_quickly(&mut this.cx);
            this.cx.shell.arrive(cpu);
        } else {
            this.load_generally()?;
        }
        if let Some((recorders, ..)) = self.recorders() {
            recorders.load(cpu);
        }
        Ok(())
    }

    /// Takes this vCPU off `cpu`. All of its state is then in `self`, and it may load anywhere.
    ///
    /// An overflow whose interrupt is still in flight is delivered at this vCPU's next entry. If a
    /// vCPU is dropped without this, [`Cpu::evict`] frees its CPU.
    #[inline]
    pub fn save(&mut self, cpu: &Cpu, hardware: &mut impl Hardware) -> Result<(), Misuse> {
        self.on(cpu, hardware)?;
        let strays = cpu.signals().strays();
        let departure = self.counters.may_hide_overflows().then(|| strays.expect()).flatten();
        if let Some((recorders, mut cx)) = self.recorders_on(cpu, hardware) {
            recorders.save(&mut cx, departure);
        }
        let mut this = self.unchecked_on(cpu, hardware);
        let OnCpu { counters, cx } = &mut this;
        // Whatever is unusual is left for the end, so that the usual case calls nothing.
        let may_be_armed = !counters.precise(cx.domain).is_empty();
        if !cx.shell.saves_quickly() || may_be_armed || counters.save_counts_quickly(cx).is_none() {
            this.save_generally(None);
            return Ok(());
        }
        let flags = this.save_globals();
        if flags == 0 && this.cx.shell.line.is_settled() && cpu.signals().doorbell().is_silent() {
            this.leave();
        } else {
            this.save_generally(Some(flags));
        }
        Ok(())
    }

    /// Runs `action`, which needs a saved vCPU, on one that is loaded on `cpu`.
    ///
    /// For example, `vcpu.while_saved(&cpu, &mut hardware, |vcpu| vcpu.snapshot())`.
    pub fn while_saved<T>(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        action: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, Misuse> {
        self.save(cpu, hardware)?;
        let result = action(self);
        self.load(cpu, hardware)?;
        Ok(result)
    }
}

impl<H: Hardware, S: Storage> OnCpu<'_, H, S> {
    #[inline(never)]
    fn load_generally(mut self) -> Result<(), Misuse> {
        let cpu = self.cx.cpu;
        if !self.cx.shell.has_planned_for(cpu) {
            cpu.admits(&self.cx.domain.model.spec)?;
        }
        let outdated = self.counters.begin_load(&mut self.cx);
        if self.cx.shell.plan_is_invalid() {
            self.make_plan();
        }
        self.counters.finish_load(&mut self.cx, outdated);
        self.cx.shell.arrive(cpu);
        Ok(())
    }

    /// Reads the global registers, and returns the overflow flags.
    #[inline(always)]
    fn save_globals(&mut self) -> u64 {
        self.cx.refresh_global_control();
        self.cx.read_flags()
    }

    /// Finishes a save. With no `flags`, the registers have yet to be read.
    #[cold]
    #[inline(never)]
    fn save_generally(mut self, flags: Option<u64>) {
        self.counters.stop_for_save(&mut self.cx);
        let flags = flags.unwrap_or_else(|| {
            self.counters.save_registers(&mut self.cx);
            self.save_globals()
        });
        self.counters.settle_overflows(&mut self.cx, flags);
        self.counters.disarm_records(&mut self.cx);
        self.leave();
    }

    #[inline(always)]
    fn leave(self) {
        self.counters.leave(self.cx.shell, self.cx.cpu);
        self.cx.shell.leave(self.cx.cpu);
    }
}
