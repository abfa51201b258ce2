//! Which events the short cut for selects may let through, with no verdict of its own.

use super::Domain;
use crate::event::Event;
use crate::vendor::EventSelect;

/// For each event code below 256, a bound on a select's unit mask and code. Every event below it counts,
/// whatever else a [plain select](crate::vendor::Control::plain_select) says.
#[derive(Clone, Debug)]
pub(crate) struct PlainEvents([u16; 256]);

impl PlainEvents {
    pub const NONE: Self = Self([0; _]);

    pub fn of(domain: &Domain) -> Self {
        let counts = |code, unit_mask| {
            let event = Event::new(code, unit_mask);
            domain.refuses(event).is_none() && domain.model.is_verbatim(event)
        };
        Self(core::array::from_fn(|code| match code as u16 {
            code if !counts(code, 0) => 0,
            // A hazard comes with every unit mask, or with those that have certain bits. A filter or
            // levelling can single out any.
            code if domain.lists_events() || !counts(code, 0xff) => {
                EventSelect::UNIT_MASK.put(1) as u16
            }
            _ => u16::MAX,
        }))
    }

    #[inline(always)]
    pub fn has(&self, EventSelect(select): EventSelect) -> bool {
        let bound = self.0.get(EventSelect::EVENT.get(select) as usize);
        bound.is_some_and(|&bound| (select as u16) < bound)
    }
}
