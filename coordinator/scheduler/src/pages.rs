//! A pool of KV pages with a prefix cache over them. The stages have one, and so has the parking memory.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use terrace_ids::{PAGE_TOKENS, WindowId};
use terrace_interface::KvUse;

use crate::Settings;
use crate::segments::{PageContent, Segments};

/// A sequence's pages, from position 0.
#[derive(Default)]
pub(crate) struct BlockTable<Id> {
    pub pages: Vec<Id>,
    /// For each page that has been published to the prefix cache, the prefix that ends with it.
    pub prefixes: Vec<Prefix>,
}

impl<Id> BlockTable<Id> {
    /// All of the published pages.
    pub fn prefix(&self) -> Prefix {
        self.prefixes.last().copied().unwrap_or_default()
    }
}

/// Names the tokens from position 0 to the end of a page, within one pool. A name is never used again, and the
/// default is the empty prefix.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Prefix(pub u64);

/// A page's keys and values are fixed by the prefix before it and its own content.
pub(crate) type Key = (Prefix, PageContent);

#[derive(Clone, Default)]
struct Page {
    references: u32,
    /// Set while the page is in the prefix cache.
    key: Option<Box<Key>>,
    /// The page's key in `PagePool::idle`, while it is there, and otherwise 0.
    idle_since: u64,
}

#[derive(Default)]
pub(crate) struct PagePool<Id> {
    pages: Vec<Page>,
    /// The lowest is taken first, so that the pages in use lie together, and on the device if they can.
    free: BTreeSet<Id>,
    /// Counts the changes to `free`.
    changes: u64,
    /// Cached pages without a reference, least recently used first.
    idle: BTreeMap<u64, Id>,
    cache: HashMap<Key, (Id, Prefix)>,
    /// Block tables that were given back, each with the newest window that may still touch its pages.
    retiring: VecDeque<(WindowId, BlockTable<Id>)>,
    /// Rises with each use. It names prefixes, and orders `idle`.
    clock: u64,
    /// For the stages' pool, as in `Settings`.
    resident_pages: usize,
    parked_pages: usize,
}

impl<Id: Copy + Default + Ord + From<u32> + Into<usize>> PagePool<Id> {
    pub fn new(pages: usize) -> Self {
        let free = (0..pages as u32).map(Id::from).collect();
        Self { pages: vec![Page::default(); pages], free, ..Self::default() }
    }

    pub fn on_stages(&Settings { kv_pages, resident_pages, parked_pages, .. }: &Settings) -> Self {
        Self { resident_pages, parked_pages, ..Self::new(kv_pages) }
    }

    pub fn available_pages(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn usage(&self) -> KvUse {
        let tokens = |pages: usize| (pages * PAGE_TOKENS) as u64;
        KvUse {
            capacity_tokens: tokens(self.pages.len()),
            used_tokens: tokens(self.pages.len() - self.available_pages()),
            cached_tokens: tokens(self.idle.len()),
        }
    }

    /// Rises whenever `held` changes.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The pages that are in use or cached, in rising order.
    pub fn held(&self) -> impl DoubleEndedIterator<Item = usize> {
        let is_held = |page: &Page| page.references > 0 || page.idle_since > 0;
        (0..self.pages.len()).filter(move |&page| is_held(&self.pages[page]))
    }

    /// Both tiers of the prefix cache keep the most recently used pages. So if the parking memory has room for as many
    /// as this pool holds, it has those.
    pub fn is_all_parked(&self) -> bool {
        self.pages.len() - self.free.len() <= self.parked_pages
    }

    /// The number of pages up to the last that is held.
    pub fn end(&self) -> usize {
        self.held().next_back().map_or(0, |page| page + 1)
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The prefixes that end with a cached page.
    pub fn prefixes(&self) -> HashSet<Prefix> {
        self.cache.values().map(|&(_, prefix)| prefix).collect()
    }

    /// Evicts the cached pages that nothing has used since `clock` gave this value, if they `may_go`.
    pub fn evict_idle(&mut self, clock: u64, may_go: impl Fn(usize) -> bool) {
        let old = self.idle.range(..=clock).map(|(_, &page)| page);
        old.filter(|&page| may_go(page.into()))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|page| self.evict(page));
    }

    pub fn is_retiring(&self) -> bool {
        !self.retiring.is_empty()
    }

    /// The leading pages of `segments` that the prefix cache has. The table holds no reference to them.
    pub fn cached(&self, segments: Segments<'_>) -> BlockTable<Id> {
        let found = segments.pages(0).scan(Prefix::default(), |before, (_, content)| {
            self.get(&(*before, content)).inspect(|&(_, prefix)| *before = prefix)
        });
        let (pages, prefixes) = found.unzip();
        BlockTable { pages, prefixes }
    }

    /// Whether a sequence of `tokens` that starts with the `shared` pages would fit if `others` were the only tables.
    pub fn would_fit<'a>(
        &self,
        tokens: usize,
        shared: &'a BlockTable<Id>,
        others: impl Iterator<Item = &'a BlockTable<Id>>,
    ) -> bool {
        let mut is_free = vec![true; self.pages.len()];
        others.chain([shared]).flat_map(|table| &table.pages).for_each(|&page| is_free[page.into()] = false);
        tokens.div_ceil(PAGE_TOKENS) - shared.pages.len() <= is_free.into_iter().filter(|&free| free).count()
    }

    /// Takes the `shared` pages, which come from `cached`, and new ones for the rest of `tokens`. It takes all or none.
    pub fn allocate(&mut self, tokens: usize, mut shared: BlockTable<Id>) -> Option<BlockTable<Id>> {
        let in_use = shared.pages.iter().filter(|&&page| self.pages[page.into()].references > 0).count();
        if tokens.div_ceil(PAGE_TOKENS) - in_use > self.available_pages() {
            return None;
        }
        shared.pages.iter().for_each(|&page| self.reference(page));
        self.grow(&mut shared, tokens);
        Some(shared)
    }

    /// Adds pages until the table holds `tokens` or the pool is empty. Returns how many of the tokens it holds.
    pub fn grow(&mut self, table: &mut BlockTable<Id>, tokens: usize) -> usize {
        while table.pages.len() * PAGE_TOKENS < tokens {
            if let Some(cached) = self.victim() {
                self.evict(cached);
            }
            let Some(page) = self.free.pop_first() else { break };
            self.changes += 1;
            self.pages[page.into()].references = 1;
            table.pages.push(page);
        }
        tokens.min(table.pages.len() * PAGE_TOKENS)
    }

    /// Adds the pages that `committed` fills to the prefix cache. Nothing writes to those again.
    pub fn publish(&mut self, table: &mut BlockTable<Id>, committed: Segments<'_>) {
        for (number, content) in committed.pages(table.prefixes.len()) {
            let (page, key) = (table.pages[number], (table.prefix(), content));
            let prefix = match self.get(&key) {
                // The cache has this page or a copy in use, and a further copy stays private.
                Some((copy, prefix)) if self.pages[copy.into()].references > 0 => prefix,
                // An idle copy could be evicted, which would cut off the pages after it, so this one replaces it.
                Some((copy, prefix)) => {
                    self.evict(copy);
                    self.insert_as(key, page, prefix)
                }
                None => self.insert(key, page),
            };
            table.prefixes.push(prefix);
        }
    }

    /// The cached page with this key, and the prefix that ends with it.
    pub fn get(&self, key: &Key) -> Option<(Id, Prefix)> {
        self.cache.get(key).copied()
    }

    /// Adds a page that is in use to the prefix cache, which must lack the key. Returns the prefix that ends with it.
    pub fn insert(&mut self, key: Key, page: Id) -> Prefix {
        self.clock += 1;
        self.insert_as(key, page, Prefix(self.clock))
    }

    fn insert_as(&mut self, key: Key, page: Id, prefix: Prefix) -> Prefix {
        self.pages[page.into()].key = Some(Box::new(key.clone()));
        self.cache.insert(key, (page, prefix));
        prefix
    }

    /// Takes the page with this key out of the prefix cache, if it is there.
    pub fn remove(&mut self, key: &Key) {
        let Some((page, _)) = self.get(key) else { return };
        if self.pages[page.into()].references > 0 { self.uncache(page) } else { self.evict(page) }
    }

    /// Lengthens a table whose pages are all published by the further full pages of `segments`, as far as there is room.
    /// Returns the indices in the table of those that the cache did not have: the caller has to fill them.
    pub fn extend(&mut self, table: &mut BlockTable<Id>, segments: Segments<'_>) -> Vec<usize> {
        let mut new = Vec::new();
        for (number, content) in segments.pages(table.pages.len()) {
            let end = (number + 1) * PAGE_TOKENS;
            if let Some((page, _)) = self.get(&(table.prefix(), content)) {
                self.reference(page);
                table.pages.push(page);
            } else if self.grow(table, end) == end {
                new.push(number);
            } else {
                break;
            }
            self.publish(table, segments.before(end));
        }
        new
    }

    /// Takes a table's pages out of the prefix cache, because their content cannot be trusted.
    pub fn unpublish(&mut self, table: &BlockTable<Id>) {
        table.pages.iter().for_each(|&page| self.uncache(page));
    }

    /// Empties the prefix cache.
    pub fn clear_cache(&mut self) {
        self.cache.clear();
        self.pages.iter_mut().for_each(|page| page.key = None);
        self.evict_idle(u64::MAX, |_| true);
    }

    /// Releases a table once `window`, the newest that may touch its pages, has retired.
    pub fn release_after(&mut self, table: BlockTable<Id>, window: WindowId) {
        self.retiring.push_back((window, table));
    }

    /// Releases the tables that waited for windows before `oldest_window`, which have all retired.
    pub fn retire(&mut self, oldest_window: WindowId) {
        while let Some((_, table)) = self.retiring.pop_front_if(|(window, _)| *window < oldest_window) {
            self.release(table);
        }
    }

    /// A further reference to these pages, which keeps them from being reused until it is released.
    pub fn pin(&mut self, pages: &[Id]) -> BlockTable<Id> {
        pages.iter().for_each(|&page| self.reference(page));
        BlockTable { pages: pages.to_vec(), prefixes: Vec::new() }
    }

    /// Drops a table's references. No window in flight may rely on them.
    pub fn release(&mut self, table: BlockTable<Id>) {
        // Last page first, so that a cached prefix is evicted from its end.
        for id in table.pages.into_iter().rev() {
            let page = &mut self.pages[id.into()];
            page.references -= 1;
            if page.references == 0 && page.key.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if page.references == 0 {
                self.free.insert(id);
                self.changes += 1;
            }
        }
    }

    pub fn uncache(&mut self, page: Id) {
        if let Some(key) = self.pages[page.into()].key.take() {
            self.cache.remove(&*key);
        }
    }

    /// The cached page that makes way for a new one: if none is free, or if the new one would have to lie in RAM while
    /// a parked one is resident.
    fn victim(&self) -> Option<Id> {
        let (mut oldest_first, is_resident) =
            (self.idle.values(), |&page: &Id| page.into() < self.resident_pages);
        match self.free.first() {
            None => oldest_first.next().copied(),
            Some(free) if is_resident(free) || !self.is_all_parked() => None,
            Some(_) => oldest_first.copied().find(is_resident),
        }
    }

    /// Frees a page that has no reference.
    fn evict(&mut self, page: Id) {
        self.uncache(page);
        self.idle.remove(&std::mem::take(&mut self.pages[page.into()].idle_since));
        self.free.insert(page);
        self.changes += 1;
    }

    fn reference(&mut self, page: Id) {
        let page = &mut self.pages[page.into()];
        self.idle.remove(&std::mem::take(&mut page.idle_since));
        page.references += 1;
    }
}

#[cfg(test)]
mod tests {
    use terrace_ids::PageId;

    use super::*;

    type Pool = PagePool<PageId>;

    fn text(first: u32, pages: usize) -> Vec<u32> {
        (first..).take(pages * PAGE_TOKENS).collect()
    }

    fn plain(tokens: &[u32]) -> Segments<'_> {
        Segments { tokens, pictures: &[] }
    }

    /// Runs a request to its end, and returns the pages that it found in the cache.
    fn run(pool: &mut Pool, tokens: &[u32]) -> usize {
        let mut table = pool.allocate(tokens.len(), pool.cached(plain(tokens))).unwrap();
        let cached_pages = table.prefixes.len();
        pool.publish(&mut table, plain(tokens));
        pool.release(table);
        cached_pages
    }

    #[test]
    fn pages_come_free_only_after_their_windows() {
        let mut pool = Pool::new(2);
        let table = pool.allocate(2 * PAGE_TOKENS, BlockTable::default()).unwrap();
        pool.release_after(table, WindowId(7));
        pool.retire(WindowId(7));
        assert!(pool.allocate(1, BlockTable::default()).is_none());
        pool.retire(WindowId(8));
        assert_eq!(pool.available_pages(), 2);
    }

    #[test]
    fn a_recomputed_page_replaces_its_idle_copy() {
        let (pool, tokens) = (&mut Pool::new(3), text(0, 2));
        run(pool, &tokens[..PAGE_TOKENS]);
        let mut table = pool.allocate(tokens.len(), BlockTable::default()).unwrap();
        pool.publish(&mut table, plain(&tokens));
        run(pool, &text(1000, 1));
        assert_eq!(pool.cached(plain(&tokens)).pages, table.pages);
    }

    #[test]
    fn the_least_recently_used_prefix_is_evicted_from_its_end() {
        let pool = &mut Pool::new(5);
        let (a, b) = (text(0, 2), text(1000, 2));
        assert_eq!([&a, &b, &a].map(|tokens| run(pool, tokens)), [0, 0, 2]);
        run(pool, &text(2000, 2));
        assert_eq!([&a, &b].map(|tokens| run(pool, tokens)), [2, 1]);
    }

    #[test]
    fn a_page_matches_only_after_the_same_prefix() {
        let pool = &mut Pool::new(8);
        run(pool, &[text(0, 1), text(1000, 1)].concat());
        run(pool, &text(2000, 1));
        assert_eq!(run(pool, &[text(2000, 1), text(1000, 1)].concat()), 1);
        pool.clear_cache();
        assert_eq!((run(pool, &text(0, 1)), pool.available_pages()), (0, 8));
    }
}
