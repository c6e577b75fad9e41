//! Causal attention over a paged KV cache, divided among the pool's threads.
//!
//! A long window has a task for each tile of queries, which walks its pieces. A short one has a task for each
//! piece, and merges afterwards. Both merge the same pieces in the same order.

use std::ops::Range;

use crate::indexer::first_bits;
use crate::piece::{MOST_HEAD_VALUES, PIECE_TOKENS, Partial, Piece, Softmax, TILE_QUERIES, Typed};
use crate::pool::Seat;
use crate::prefetch::touch;
use crate::project::nth_range;
use crate::shared::{Shared, room};
use crate::{Cell, Choice, Kernels, Level, Norm, Rotary, sigmoid};

/// With fewer tiles than this for each thread, pieces become tasks.
const TILES_A_THREAD: usize = 4;

/// Unless their results would take more than this.
const MOST_KEPT_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    /// Divides `queries`. Consecutive query heads share one.
    pub kv: usize,
    pub size: usize,
    pub cell: Cell,
    /// Each query head is followed by as many values, whose sigmoids multiply its result.
    pub gated: bool,
}

impl Heads {
    pub const MOST_SIZE: usize = MOST_HEAD_VALUES;

    /// Of one layer.
    pub fn page_bytes(self) -> usize {
        self.kv * self.piece_bytes()
    }

    /// Values in a token's [Q | K | V].
    pub fn projected_width(self) -> usize {
        self.query_at(self.queries) + 2 * self.kv * self.size
    }

    /// The most that `Kernels::attend` keeps between its phases.
    pub fn most_kept_bytes(self, threads: usize, context_tokens: usize) -> usize {
        let results = TILES_A_THREAD * threads * TILE_QUERIES * context_tokens.div_ceil(PIECE_TOKENS);
        if threads > 1 { self.kept_bytes(results).min(MOST_KEPT_BYTES) } else { 0 }
    }

    fn kept_bytes(self, results: usize) -> usize {
        results * (size_of::<Softmax>() + self.size * size_of::<f32>())
    }

    /// In a token's row. K follows the last query.
    fn query_at(self, head: usize) -> usize {
        head * self.size * (1 + usize::from(self.gated))
    }

    fn piece_bytes(self) -> usize {
        2 * PIECE_TOKENS * self.cell.head_bytes(self.size)
    }

    fn group(self) -> usize {
        self.queries / self.kv
    }
}

/// Consecutive tokens of one sequence, and its pages from position 0 on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run<'a> {
    pub position: usize,
    pub tokens: usize,
    pub pages: &'a [u32],
    /// In recurrent layers, the slot with the state before the first token; none stands for zeros.
    pub state: Option<u32>,
    /// The slots that get the state after each of the last `keep.len()` tokens.
    pub keep: &'a [u32],
}

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: Heads,
    /// Of each head, before it is rotated.
    pub q_norm: Option<Norm<'a>>,
    pub k_norm: Option<Norm<'a>>,
    pub rotary: &'a Rotary,
    pub scale: f32,
    /// In the order of the window's tokens.
    pub runs: &'a [Run<'a>],
    /// Of the projected rows, which may go on after V.
    pub width: usize,
    /// Without one, a token sees all positions up to its own.
    pub choice: Option<&'a Choice>,
}

/// Some queries of one run and KV head. The run's queries are numbered by token, then by head in the group.
struct Tile {
    run: usize,
    /// Of the run's first token, in the window.
    first_token: usize,
    kv_head: usize,
    queries: Range<usize>,
    pieces: usize,
    /// If pieces are tasks: the number of its first, and of that one's first kept result.
    first_task: usize,
    first_kept: usize,
}

#[derive(Default)]
pub(crate) struct Buffers {
    tiles: Vec<Tile>,
    /// Each token's page, and its place there.
    cells: Vec<(usize, usize)>,
    kept_softmax: Vec<Softmax>,
    kept_values: Vec<f32>,
}

impl Kernels {
    /// Takes a row of [Q | K | V] for each token, rotates it in place, stores K and V in one layer's `cache`,
    /// and fills a row of `output` with the heads' results.
    pub fn attend(
        &mut self,
        attention: &Attention<'_>,
        projected: &mut [f32],
        cache: &mut [u8],
        output: &mut [f32],
    ) {
        let heads = attention.heads;
        assert!(heads.size <= Heads::MOST_SIZE && heads.queries.is_multiple_of(heads.kv), "{heads:?}");
        self.store(attention, projected, cache);
        let Buffers { tiles, kept_softmax, kept_values, .. } = &mut self.attention;
        let (pieces, kept) = cut_into_tiles(attention, tiles);
        let reader = Reader { level: self.level, attention, projected, cache, output: Shared::new(output) };
        let threads = self.pool.threads();
        let has_enough_tiles =
            threads == 1 || pieces == tiles.len() || tiles.len() >= TILES_A_THREAD * threads;
        if has_enough_tiles || heads.kept_bytes(kept) > MOST_KEPT_BYTES {
            // The last tiles see the most, so they start first.
            return self.pool.deal(tiles.len(), &|task, Seat { scratch, .. }| {
                reader.walk(&tiles[tiles.len() - 1 - task], scratch.view());
            });
        }
        let softmax = Shared::new(room(kept_softmax, kept));
        let values = Shared::new(room(kept_values, kept * heads.size));
        self.pool.deal(pieces, &|task, Seat { scratch, .. }| {
            let tile = &tiles[tiles.partition_point(|tile| tile.first_task <= task) - 1];
            let (piece, partial) = (task - tile.first_task, scratch.view());
            if !reader.read(tile, piece, partial) {
                return;
            }
            for query in 0..tile.queries.len() {
                let (at, result) = (tile.kept(piece, query), partial.of(query, heads.size));
                // SAFETY: each query of each piece of each tile has a place of its own.
                unsafe {
                    softmax.part_mut(at, 1)[0] = result.0;
                    values.part_mut(at * heads.size, heads.size).copy_from_slice(result.1);
                }
            }
        });
        self.pool.for_each(tiles.len(), |task| reader.merge_kept(&tiles[task], kept_softmax, kept_values));
    }

    fn store(&mut self, attention: &Attention<'_>, projected: &mut [f32], cache: &mut [u8]) {
        let (level, heads, cells) = (self.level, attention.heads, &mut self.attention.cells);
        cells.clear();
        for run in attention.runs {
            let cell = |position| (run.pages[position / PIECE_TOKENS] as usize, position % PIECE_TOKENS);
            cells.extend((run.position..run.position + run.tokens).map(cell));
        }
        let (projected, cache) = (Shared::new(projected), Shared::new(cache));
        // A task takes whole pieces' worth of consecutive tokens, so that no two hold the same piece.
        let starts: Vec<usize> = (0..cells.len())
            .filter(|&token| token == 0 || cells[token].0 != cells[token - 1].0)
            .chain([cells.len()])
            .collect();
        let mut pages: Vec<usize> = starts[..starts.len() - 1].iter().map(|&token| cells[token].0).collect();
        pages.sort_unstable();
        assert!(pages.windows(2).all(|pair| pair[0] != pair[1]), "two runs write to one page");
        self.pool.for_each(pages.len() * heads.kv, |task| {
            let (tokens, kv_head) = (starts[task / heads.kv]..starts[task / heads.kv + 1], task % heads.kv);
            let at = cells[tokens.start].0 * heads.page_bytes() + kv_head * heads.piece_bytes();
            // SAFETY: no other task has this page and KV head.
            let piece = unsafe { cache.part_mut(at, heads.piece_bytes()) };
            for token in tokens {
                // SAFETY: this token's K, V and group of queries for this KV head are this task's alone.
                let part = |at, count| unsafe { projected.part_mut(token * attention.width + at, count) };
                let k_at = heads.query_at(heads.queries) + kv_head * heads.size;
                let (k, v) = (part(k_at, heads.size), part(k_at + heads.kv * heads.size, heads.size));
                let queries = part(heads.query_at(kv_head * heads.group()), heads.query_at(heads.group()));
                turn(level, attention, attention.q_norm, token, queries);
                turn(level, attention, attention.k_norm, token, k);
                heads.cell.store(piece, cells[token].1, k, v);
            }
        });
    }
}

/// Turns a key, or some queries and not their gates.
fn turn(level: Level, attention: &Attention<'_>, norm: Option<Norm<'_>>, token: usize, heads: &mut [f32]) {
    level.vectorized(
        #[inline(always)]
        || {
            for head in heads.chunks_mut(attention.heads.query_at(1)) {
                let head = &mut head[..attention.heads.size];
                if let Some(norm) = norm {
                    norm.apply(head);
                }
                attention.rotary.apply(token, head);
            }
        },
    );
}

/// Returns how many pieces the tiles have in all, and how many results those give.
fn cut_into_tiles(attention: &Attention<'_>, tiles: &mut Vec<Tile>) -> (usize, usize) {
    let (heads, mut first_token, mut first_task, mut first_kept) = (attention.heads, 0, 0, 0);
    tiles.clear();
    for (run, &Run { position, tokens, .. }) in attention.runs.iter().enumerate() {
        let count = tokens * heads.group();
        for kv_head in 0..heads.kv {
            for queries in (0..count.div_ceil(TILE_QUERIES)).map(|tile| nth_range(tile, TILE_QUERIES, count))
            {
                let pieces = (position + (queries.end - 1) / heads.group()) / PIECE_TOKENS + 1;
                let kept = pieces * queries.len();
                tiles.push(Tile { run, first_token, kv_head, queries, pieces, first_task, first_kept });
                (first_task, first_kept) = (first_task + pieces, first_kept + kept);
            }
        }
        first_token += tokens;
    }
    (first_task, first_kept)
}

impl Tile {
    fn kept(&self, piece: usize, query: usize) -> usize {
        self.first_kept + piece * self.queries.len() + query
    }
}

/// A query of a tile.
#[derive(Clone, Copy)]
struct Query {
    position: usize,
    /// In the window.
    token: usize,
    head: usize,
}

struct Reader<'a> {
    level: Level,
    attention: &'a Attention<'a>,
    projected: &'a [f32],
    cache: &'a [u8],
    output: Shared<'a, f32>,
}

impl Reader<'_> {
    #[inline(always)]
    fn query(&self, tile: &Tile, index: usize) -> Query {
        let (group, number) = (self.attention.heads.group(), tile.queries.start + index);
        Query {
            position: self.attention.runs[tile.run].position + number / group,
            token: tile.first_token + number / group,
            head: tile.kv_head * group + number % group,
        }
    }

    /// The query's values, and then its gate's if it has one.
    #[inline(always)]
    fn values(&self, Query { token, head, .. }: Query) -> &[f32] {
        let Attention { heads, width, .. } = *self.attention;
        &self.projected[token * width + heads.query_at(head)..][..heads.query_at(1)]
    }

    /// How many of a piece's positions are not later than the query's, and which of those are hidden from it.
    #[inline(always)]
    fn sight(&self, Query { position, token, .. }: Query, piece: usize) -> (usize, u128) {
        let visible = (position + 1).saturating_sub(piece * PIECE_TOKENS).min(PIECE_TOKENS);
        (visible, self.attention.choice.map_or(0, |choice| choice.hidden(token, piece)))
    }

    #[inline(always)]
    fn sees(&self, query: Query, piece: usize) -> bool {
        let (visible, hidden) = self.sight(query, piece);
        hidden != first_bits(visible)
    }

    /// False, with nothing read, if no query of the tile sees the piece.
    fn read(&self, tile: &Tile, piece: usize, partial: &mut Partial) -> bool {
        if !(0..tile.queries.len()).rev().any(|index| self.sees(self.query(tile, index), piece)) {
            return false;
        }
        let Attention { heads, scale, runs, .. } = *self.attention;
        let at =
            runs[tile.run].pages[piece] as usize * heads.page_bytes() + tile.kv_head * heads.piece_bytes();
        let stored = &self.cache[at..][..heads.piece_bytes()];
        let (mut queries, mut visible) = ([&[][..]; TILE_QUERIES], [0; TILE_QUERIES]);
        let (queries, visible) = (&mut queries[..tile.queries.len()], &mut visible[..tile.queries.len()]);
        let mut hidden = [0; TILE_QUERIES];
        for index in 0..queries.len() {
            let query = self.query(tile, index);
            queries[index] = &self.values(query)[..heads.size];
            (visible[index], hidden[index]) = self.sight(query, piece);
        }
        // Strips cross the rows, in strides that hardware prefetchers do not follow.
        let (values, keys) = stored.split_at(stored.len() / 2);
        touch(keys);
        touch(&values[..values.len() / PIECE_TOKENS * visible[visible.len() - 1]]);
        let head_size = heads.size;
        let piece = Piece { stored, head_size, scale, queries, visible, hidden: &hidden, partial };
        match heads.cell {
            Cell::F32 => self.level.run(Typed::<4>(piece)),
            Cell::F16 => self.level.run(Typed::<2>(piece)),
            Cell::Int8 => self.level.run(Typed::<1>(piece)),
        }
        true
    }

    fn walk(&self, tile: &Tile, partial: &mut Partial) {
        let (mut softmax, size) = ([Softmax::default(); TILE_QUERIES], self.attention.heads.size);
        for piece in 0..tile.pieces {
            self.read(tile, piece, partial);
            self.merge(tile, piece, &mut softmax, &|query| partial.of(query, size));
        }
    }

    fn merge_kept(&self, tile: &Tile, kept_softmax: &[Softmax], kept_values: &[f32]) {
        let (mut softmax, size) = ([Softmax::default(); TILE_QUERIES], self.attention.heads.size);
        for piece in 0..tile.pieces {
            self.merge(tile, piece, &mut softmax, &|query| {
                let at = tile.kept(piece, query);
                (kept_softmax[at], &kept_values[at * size..][..size])
            });
        }
    }

    /// Merges a piece into the output of each query that sees it, and divides and gates after a query's last piece.
    fn merge<'b>(
        &self,
        tile: &Tile,
        piece: usize,
        softmax: &mut [Softmax],
        result_of: &dyn Fn(usize) -> (Softmax, &'b [f32]),
    ) {
        let heads = self.attention.heads;
        self.level.vectorized(
            #[inline(always)]
            || {
                for (index, softmax) in softmax[..tile.queries.len()].iter_mut().enumerate() {
                    let query @ Query { position, token, head } = self.query(tile, index);
                    let at = (token * heads.queries + head) * heads.size;
                    // SAFETY: a query belongs to one tile, which one task merges.
                    let values = unsafe { self.output.part_mut(at, heads.size) };
                    if self.sees(query, piece) {
                        let (next, next_values) = result_of(index);
                        softmax.merge(values, next, next_values);
                    }
                    if piece == position / PIECE_TOKENS {
                        values.iter_mut().for_each(|value| *value /= softmax.sum);
                        for (value, gate) in values.iter_mut().zip(&self.values(query)[heads.size..]) {
                            *value *= sigmoid(*gate);
                        }
                    }
                }
            },
        );
    }
}
