//! A stage, by the contract in `worker.proto`. A layer takes two steps: route, then compute and combine.

use std::collections::VecDeque;
use std::ops::Range;

use terrace_board::Geometry;
use terrace_ids::{Helper, PAGE_TOKENS, Place, WorkerId};
use terrace_protocol::{Finished, Report, SequenceMasks, TableEntry, Window, sample_window, with_rows};

use crate::board::{Board, Order, parity};
use crate::pool::Borrower;
use crate::scenario::Scenario;
use crate::toy::{KvCache, Residual, VOCAB, proposals};
use crate::violation::{Checked, window_rule};

struct Pass {
    window: Window,
    rows: Vec<Residual>,
    layer: usize,
    /// Tokens routed to each expert of the layer.
    uses: Vec<u32>,
    /// Where the router found each expert of the layer. Every one must stay there until the layer ends.
    sources: Vec<(u32, Place)>,
    finished: Finished,
    report: Report,
}

impl Pass {
    fn is_routed(&self) -> bool {
        !self.sources.is_empty()
    }
}

pub struct Stage {
    index: usize,
    layers: Range<usize>,
    geometry: Geometry,
    history_tokens: usize,
    table: Vec<TableEntry>,
    caches: Vec<KvCache>,
    queue: VecDeque<Window>,
    pub masks: Vec<SequenceMasks>,
    pass: Option<Pass>,
    /// The window just before, and its result. Both are empty if it was aborted.
    last: (Window, Finished),
}

impl Stage {
    pub fn new(index: usize, scenario: &Scenario) -> Self {
        let (layers, settings) = (scenario.sizing.stages[index].banks.clone(), &scenario.settings);
        let geometry = settings.geometry;
        Self {
            index,
            geometry,
            history_tokens: settings.history_tokens,
            table: vec![TableEntry::default(); geometry.banks * geometry.experts],
            caches: layers.clone().map(|_| KvCache::new(settings.kv_pages, settings.state_slots)).collect(),
            layers,
            queue: VecDeque::new(),
            masks: Vec::new(),
            pass: None,
            last: Default::default(),
        }
    }

    pub fn accept(&mut self, window: Window, board: &mut Board) -> Checked {
        let (id, sequences) = (window.id, &window.sequences);
        let newest = std::mem::replace(&mut board.mailboxes_mut(self.index, id).newest_window, id);
        window_rule(
            newest < id && board.mailboxes(self.index, id + 1).newest_window < id,
            id,
            "ids must rise",
        )?;
        let mut unfinished = self.queue.iter().chain(self.pass.as_ref().map(|pass| &pass.window));
        window_rule(unfinished.all(|other| parity(other.id) != parity(id)), id, "its parity is in use")?;
        let tokens: usize = sequences.iter().map(|scheduled| scheduled.tokens.len()).sum();
        let outputs: usize = sequences.iter().map(|scheduled| scheduled.outputs as usize).sum();
        let fits =
            (1..=self.geometry.window_tokens).contains(&tokens) && outputs <= self.geometry.output_rows;
        window_rule(fits, id, "it is empty or too large")?;
        let room = window.workspace.map_or(self.geometry.own_tokens, |workspace| workspace.tokens as usize);
        window_rule(tokens <= room, id, "it lacks a workspace")?;
        for scheduled in sequences {
            let further = scheduled.drafting.as_ref().map_or(0, |drafting| drafting.depth as usize - 1);
            let end = scheduled.position as usize + scheduled.tokens.len() + further;
            window_rule(scheduled.pages.len() * PAGE_TOKENS >= end, id, "a sequence lacks pages")?;
            let is_written = |slot| {
                sequences.iter().any(|other| other.keep == Some(slot) || other.snapshot_slots.contains(&slot))
            };
            window_rule(!scheduled.state.is_some_and(is_written), id, "it writes a state that it reads")?;
            window_rule(
                scheduled.follows.is_none() || self.geometry.stages == 1,
                id,
                "it follows across stages",
            )?;
        }
        self.queue.push_back(window);
        Ok(())
    }

    pub fn can_step(&self, board: &Board) -> bool {
        let Some(pass) = &self.pass else { return !self.queue.is_empty() };
        let id = pass.window.id;
        let mut orders = board.mailboxes(self.index, id).orders.iter().flatten();
        let is_waiting = orders.any(|order| order.window == id) || self.awaited(board).next().is_some();
        !is_waiting || board.is_aborted(self.index, id)
    }

    /// The copies that the router is waiting for, as (tier, round).
    pub fn awaited(&self, board: &Board) -> impl Iterator<Item = (WorkerId, u32)> {
        let waits = |pass: &&Pass| {
            pass.window.wait_for_copies && !pass.is_routed() && !board.is_aborted(self.index, pass.window.id)
        };
        let routed = self.pass.iter().filter(waits).flat_map(|pass| self.routed(pass));
        routed.filter_map(|(expert, _)| self.pending(expert, board))
    }

    pub fn step(&mut self, board: &mut Board) -> Checked<Option<Finished>> {
        let Some(mut pass) = self.pass.take() else { return self.begin(board) };
        let is_intact = self.borrower(board).use_window(&pass.window)?;
        window_rule(is_intact, pass.window.id, "its workspace was overwritten")?;
        if board.is_aborted(self.index, pass.window.id) {
            self.scribble(&mut pass, board);
            return Ok(Some(self.give_up(pass.window.id)));
        }
        if pass.is_routed() {
            pass.sources.drain(..).try_for_each(|(expert, place)| board.memory.read(expert, place))?;
            pass.layer += 1;
            if pass.layer == self.layers.end {
                return Ok(Some(self.finish(pass, board)));
            }
            self.mix(&mut pass);
        } else {
            self.route(&mut pass, board)?;
        }
        self.pass = Some(pass);
        Ok(None)
    }

    pub fn borrower<'a>(&'a mut self, board: &'a mut Board) -> Borrower<'a> {
        Borrower { stage: self.index, caches: &mut self.caches, memory: &mut board.memory }
    }

    fn begin(&mut self, board: &mut Board) -> Checked<Option<Finished>> {
        let Some(mut window) = self.queue.pop_front() else { return Ok(None) };
        window.table.iter().for_each(|entry| self.table[entry.expert as usize] = *entry);
        let mailboxes = &board.mailboxes(self.index, window.id).orders[..1 + usize::from(window.use_peer)];
        let at_work = mailboxes.iter().flatten().any(|order| order.is_taken);
        window_rule(!at_work, window.id, "a helper still has its mailbox")?;
        let Some(rows) = self.inputs(&mut window, board) else { return Ok(Some(self.give_up(window.id))) };
        self.borrower(board).use_window(&window)?;
        let mut pass = Pass {
            finished: Finished { window: window.id, ..Finished::default() },
            window,
            rows,
            layer: self.layers.start,
            uses: vec![0; self.geometry.experts],
            sources: Vec::new(),
            report: Report::default(),
        };
        self.mix(&mut pass);
        self.pass = Some(pass);
        Ok(None)
    }

    /// `None` if it follows a window that was aborted.
    fn inputs(&self, window: &mut Window, board: &Board) -> Option<Vec<Residual>> {
        let mut rows = Vec::new();
        for scheduled in &mut window.sequences {
            scheduled.follow(&self.last.0.sequences, &self.last.1, self.history_tokens)?;
            rows.extend(scheduled.tokens.iter().copied().map(Residual::embed));
        }
        if self.index > 0 {
            let handed_over = &board.mailboxes(self.index - 1, window.id).residual;
            rows.iter_mut().zip(handed_over).for_each(|(row, handed)| *row = *handed);
        }
        Some(rows)
    }

    /// Attention, and the router's picks.
    fn mix(&mut self, pass: &mut Pass) {
        let mut rows = &mut pass.rows[..];
        for scheduled in &pass.window.sequences {
            let own = rows.split_off_mut(..scheduled.tokens.len()).expect("a row for each token");
            self.caches[pass.layer - self.layers.start].attend(scheduled, own);
        }
        pass.uses.fill(0);
        pass.rows.iter().for_each(|row| pass.uses[row.route(self.geometry.experts)] += 1);
    }

    fn route(&self, pass: &mut Pass, board: &mut Board) -> Checked {
        let (id, first) = (pass.window.id, (pass.layer * self.geometry.experts) as u32);
        for expert in first..first + self.geometry.experts as u32 {
            let place = self.place(expert, board);
            window_rule(
                pass.window.use_peer || !matches!(place, Place::Peer(_)),
                id,
                "it names an absent peer",
            )?;
            pass.sources.push((expert, place));
        }
        let pull_share = pass.window.pull_share.unwrap_or(0.3);
        for (expert, count) in self.routed(pass).collect::<Vec<_>>() {
            let place = self.place(expert, board);
            let pulls = matches!(place, Place::Ram(_)) && (expert % 4) as f32 / 4.0 < pull_share;
            let (helper, counter) = match place {
                Place::Slot(_) => (None, &mut pass.report.hits),
                Place::Peer(_) => (Some(Helper::Peer), &mut pass.report.peer_hits),
                _ => ((!pulls).then_some(Helper::Cpu), &mut pass.report.misses),
            };
            *counter += count;
            pass.finished.used_experts.push(expert);
            pass.finished.use_counts.push(count);
            let Some(helper) = helper else { continue };
            let mailbox = &mut board.mailboxes_mut(self.index, id).orders[helper as usize];
            mailbox.take_if(|order| order.window != id);
            mailbox
                .get_or_insert(Order { window: id, reads: Vec::new(), is_taken: false })
                .reads
                .push((expert, place));
        }
        Ok(())
    }

    fn routed(&self, pass: &Pass) -> impl Iterator<Item = (u32, u32)> {
        let experts = (pass.layer * self.geometry.experts) as u32..;
        experts.zip(pass.uses.iter().copied()).filter(|&(_, count)| count > 0)
    }

    fn pending(&self, expert: u32, board: &Board) -> Option<(WorkerId, u32)> {
        let entry = self.table[expert as usize];
        let tier = board.memory.tier(expert, Place::from_word(entry.next))?;
        let landed = board.landed[tier.index()][expert as usize / self.geometry.experts];
        (landed < entry.round).then_some((tier, entry.round))
    }

    fn place(&self, expert: u32, board: &Board) -> Place {
        let entry = self.table[expert as usize];
        let has_landed = entry.round != 0 && self.pending(expert, board).is_none();
        Place::from_word(if has_landed { entry.next } else { entry.now })
    }

    fn finish(&mut self, mut pass: Pass, board: &mut Board) -> Finished {
        let id = pass.window.id;
        if self.layers.end == self.geometry.banks {
            let (logits, mut end) = (&mut board.logits[parity(id)], 0);
            logits.clear();
            for scheduled in &pass.window.sequences {
                end += scheduled.tokens.len();
                for row in &pass.rows[end - scheduled.outputs as usize..end] {
                    pass.finished.tokens.push(row.argmax());
                    logits.extend(if scheduled.logits { row.logits() } else { [f32::NAN; VOCAB] });
                }
            }
            logits.resize(self.geometry.output_rows * VOCAB, f32::NAN);
            let row = |row| terrace_sampler::Row::new(&logits[row * VOCAB..][..VOCAB]);
            sample_window(&pass.window, &mut self.masks, &mut pass.finished, row);
            for (scheduled, rows) in with_rows(&pass.window.sequences) {
                let accepted =
                    scheduled.accepted(&pass.finished.tokens[rows]).zip(scheduled.drafting.as_ref());
                let made = accepted.map(|((answered, counted), drafting)| {
                    proposals(answered[answered.len() - 1], scheduled.position as usize + counted, drafting)
                });
                pass.finished.proposals.push(made.unwrap_or_default());
            }
        }
        board.mailboxes_mut(self.index, id).residual = pass.rows;
        self.last = (pass.window, pass.finished.clone());
        Finished { report: Some(pass.report), ..pass.finished }
    }

    /// An aborted window may go on computing garbage, into whatever it would have written.
    fn scribble(&mut self, pass: &mut Pass, board: &mut Board) {
        pass.rows.fill(Residual::default());
        for layer in pass.layer + 1..self.layers.end {
            pass.layer = layer;
            self.mix(pass);
        }
        board.mailboxes_mut(self.index, pass.window.id).residual.fill(Residual::default());
        if self.layers.end == self.geometry.banks {
            board.logits[parity(pass.window.id)].fill(f32::NAN);
        }
    }

    fn give_up(&mut self, window: u64) -> Finished {
        self.last = Default::default();
        Finished { window, aborted: true, report: Some(Report::default()), ..Finished::default() }
    }
}
