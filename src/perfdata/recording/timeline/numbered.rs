//! A list whose items keep their numbers when others are taken out.

pub(super) struct Numbered<T> {
    /// In the order of their numbers.
    items: Vec<(u32, T)>,
    next: u32,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            next: 0,
        }
    }
}

impl<T> Numbered<T> {
    /// The number that the next item will get.
    pub fn next_number(&self) -> u32 {
        self.next
    }

    pub fn push(&mut self, item: T) {
        self.items.push((self.next, item));
        self.next += 1;
    }

    /// An item's index is its number until some have been taken out, which only a stream does.
    #[inline]
    fn index_of(&self, number: u32) -> Option<usize> {
        match self.items.get(number as usize) {
            Some((own, _)) if *own == number => Some(number as usize),
            _ => self
                .items
                .binary_search_by_key(&number, |(own, _)| *own)
                .ok(),
        }
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        Some(&self.items[self.index_of(number)?].1)
    }

    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let index = self.index_of(number)?;
        Some(&mut self.items[index].1)
    }

    /// The items from the number `first` on.
    pub fn since(&self, first: u32) -> impl Iterator<Item = (u32, &T)> {
        let start = self.items.partition_point(|(number, _)| *number < first);
        self.items[start..]
            .iter()
            .map(|(number, item)| (*number, item))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.items.retain_mut(|(_, item)| keep(item));
    }
}
