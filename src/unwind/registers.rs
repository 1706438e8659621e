//! The registers of one frame, by their DWARF numbers. Each may be known or not.

#[derive(Clone, Copy)]
pub(super) struct Registers {
    values: [u64; Self::COUNT as usize],
    /// One bit for each register, which is set if its value is known.
    known: u64,
}

impl Registers {
    /// This is enough for arm64's 31 general registers, its stack pointer and its program counter.
    pub const COUNT: u16 = 33;
    pub const NONE: Self = Self {
        values: [0; _],
        known: 0,
    };

    #[inline]
    pub fn get(&self, register: u16) -> Option<u64> {
        let value = *self.values.get(usize::from(register))?;
        let is_known = self.known & (1 << register) != 0;
        is_known.then_some(value)
    }

    /// Sets a register, or makes it unknown. A register that we do not track is ignored.
    #[inline]
    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known &= !(1 << register);
            self.known |= u64::from(value.is_some()) << register;
        }
    }
}
