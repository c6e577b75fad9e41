//! A decoding request's share of a window: a first token that is known, left to the stage or guessed, and drafts.

use terrace_ids::SMALL_WINDOW_TOKENS;
use terrace_protocol::{Drafting, Proposal};

use super::proposals::expected;
use crate::draft::{Cost, Draft, Drafter, Lookup, Mtp, ProposalRates, likelier};
use crate::pipeline::{FirstToken, Scheduled};
use crate::requests::Requests;
use crate::sequence::Sequence;
use crate::{RequestId, Settings};

/// A request's next decode step, before it is known how many of its drafts go in.
pub(super) struct Decode {
    request: RequestId,
    position: usize,
    first_token: FirstToken,
    token: u32,
    drafts: Vec<Draft>,
}

impl Decode {
    /// Whether the step builds on a window that has had no verdict.
    pub fn is_ahead(&self) -> bool {
        self.first_token != FirstToken::Last
    }
}

pub(crate) struct DecodePlanner {
    settings: Settings,
    pub drafter: Box<dyn Drafter>,
    pub cost: Cost,
    /// Counts the guesses made, for `wrong_guess_every`.
    guesses: u64,
}

impl DecodePlanner {
    pub fn new(settings: Settings) -> Self {
        Self {
            drafter: if settings.has_draft_layer {
                Box::new(Mtp::new(settings.geometry.vocab))
            } else {
                Box::<Lookup>::default()
            },
            settings,
            cost: Cost::default(),
            guesses: 0,
        }
    }

    /// The most decode steps and drafts in a window.
    pub fn most_tokens(&self) -> usize {
        self.settings.geometry.output_rows.min(self.settings.geometry.window_tokens)
    }

    /// A step for a request that is in no window in flight. `None` if there is no page for it.
    pub(super) fn resume(
        &mut self,
        id: RequestId,
        requests: &mut Requests,
        is_alone: bool,
    ) -> Option<Decode> {
        let sequence = requests.running.get_mut(&id)?;
        if sequence.picks().is_empty() {
            return Some(self.after_last_token(sequence, is_alone));
        }
        let position = sequence.tokens.len() + sequence.picks().len() - 1;
        (requests.pool.grow(&mut sequence.table, position + 1) > position)
            .then(|| self.after_picks(sequence, position))
    }

    /// A step from the stage's last pick, at `position`. Lookup has not seen the picks, so it must have foreseen them.
    fn after_picks(&mut self, sequence: &Sequence, position: usize) -> Decode {
        let picks = sequence.picks();
        let copied =
            self.drafter.look_up(sequence.id, &sequence.tokens, picks.len() + self.settings.spec_tokens - 1);
        let is_foreseen = copied.iter().map(|draft| &draft.token).take(picks.len()).eq(picks);
        let copied = if is_foreseen { copied[picks.len()..].to_vec() } else { Vec::new() };
        let prediction = sequence.checks.oldest().and_then(|window| window.prediction.as_ref());
        let proposed = prediction.zip(self.drafter.proposal_rates(sequence.id)).map(|(made, rates)| {
            let draft = |(index, &Proposal { token, confidence })| Draft {
                token,
                probability: rates.by_class[Drafting::class(index, confidence)],
            };
            made.proposals.iter().enumerate().map(draft).collect()
        });
        let drafts = likelier(proposed.unwrap_or_default(), copied);
        self.step(sequence, position, FirstToken::Guess, picks[picks.len() - 1], drafts)
    }

    fn after_last_token(&mut self, sequence: &Sequence, is_alone: bool) -> Decode {
        let position = sequence.tokens.len() - 1;
        let may_draft = self.settings.spec_tokens > 1 && !sequence.faults.is_suspect();
        // This asks for one draft more than fits, which shows whether the next window could start on a guess.
        let mut drafts = if may_draft {
            self.drafter.draft(sequence.id, &sequence.tokens, self.settings.spec_tokens)
        } else {
            Vec::new()
        };
        if is_alone && self.is_last_better_as_guess(&drafts) {
            drafts.pop();
        }
        self.step(sequence, position, FirstToken::Last, sequence.tokens[position], drafts)
    }

    /// The last draft that there is can be verified in this window, or be the guess that starts the next one early.
    fn is_last_better_as_guess(&self, drafts: &[Draft]) -> bool {
        self.settings.is_pipelined()
            && self.settings.spec_min_p > 0.0
            && (1..self.settings.spec_tokens).contains(&drafts.len())
            && drafts.iter().map(|draft| draft.probability).product::<f32>() >= self.settings.pipeline_theta
            && self.cost.favours_guess(drafts)
    }

    /// A step from whatever `newest` yields, which the stage fills in without a round trip. It has room for as many
    /// proposals as would be worth verifying if the draft layer were sure of them.
    pub(super) fn follow(&mut self, newest: &Scheduled, requests: &mut Requests) -> Option<Decode> {
        let sequence = requests.running.get_mut(&newest.request)?;
        let position = newest.positions().end;
        let can_follow = self.settings.geometry.stages == 1
            && newest.stage_samples
            && newest.message.follows.is_none()
            && requests.pool.grow(&mut sequence.table, position + 1) > position;
        can_follow.then(|| {
            let best_rates = |rates: ProposalRates| {
                let (first, deeper) = rates.by_class.split_at(Drafting::LEVELS);
                [first, deeper].map(|rates| rates.iter().copied().fold(0.0, f32::max))
            };
            self.step(sequence, position, FirstToken::Follows, 0, self.proposals_of(newest, best_rates))
        })
    }

    /// Stand-ins for the proposals that `newest` will make, at the rates that `choose` picks.
    fn proposals_of(&self, newest: &Scheduled, choose: impl Fn(ProposalRates) -> [f32; 2]) -> Vec<Draft> {
        let asked = newest.message.drafting.as_ref().zip(self.drafter.proposal_rates(newest.request));
        asked.map_or_else(Vec::new, |(drafting, rates)| {
            expected(&self.settings, choose(rates), drafting.depth as usize)
        })
    }

    /// Whether to wait for the verdict on these sequences instead of following them. That costs a round trip, but
    /// allows lookup's drafts.
    pub(super) fn favours_waiting(&mut self, awaiting: &[&Scheduled], requests: &Requests) -> bool {
        let (mut sooner, mut later, mut copies) = (Vec::new(), Vec::new(), false);
        for newest in awaiting {
            let sequence = &requests.running[&newest.request];
            let limit = if sequence.faults.is_suspect() { 0 } else { self.settings.spec_tokens - 1 };
            let copied = self.drafter.look_up(sequence.id, &sequence.tokens, limit);
            let [proposed, copied] = [self.proposals_of(newest, |rates| rates.mean), copied]
                .map(|drafts| self.likely(sequence, newest.positions().end, drafts));
            copies |= !copied.is_empty();
            later.push(likelier(proposed.clone(), copied));
            sooner.push(proposed);
        }
        let room = self.room(awaiting.len(), 0);
        if self.settings.spec_min_p == 0.0 {
            return copies && room > 0;
        }
        self.cost.favours_waiting(&sooner, &later, room)
    }

    /// A step on the guess that all of `newest` is accepted, and that the drafter knows the token after it.
    pub(super) fn guess(&mut self, newest: &Scheduled, requests: &mut Requests) -> Option<Decode> {
        let sequence =
            requests.running.get_mut(&newest.request).filter(|sequence| !sequence.checks.are_pending())?;
        let position = newest.positions().end;
        let assumed = &newest.message.tokens[sequence.tokens.len() - newest.positions().start..];
        let drafts =
            self.drafter.draft(sequence.id, &sequence.tokens, assumed.len() + self.settings.spec_tokens);
        let (guessed, rest) = drafts.split_at_checked(assumed.len() + 1)?;
        let probability: f32 = guessed.iter().map(|draft| draft.probability).product();
        if probability < self.settings.pipeline_theta
            || assumed.iter().zip(guessed).any(|(&token, draft)| token != draft.token)
            || requests.pool.grow(&mut sequence.table, position + 1) <= position
        {
            return None;
        }
        self.guesses += 1;
        let is_spoiled = self.guesses.is_multiple_of(self.settings.wrong_guess_every.into());
        let token =
            (guessed[assumed.len()].token + u32::from(is_spoiled)) % self.settings.geometry.vocab as u32;
        Some(self.step(sequence, position, FirstToken::Guess, token, rest.to_vec()))
    }

    fn step(
        &self,
        sequence: &Sequence,
        position: usize,
        first_token: FirstToken,
        token: u32,
        drafts: Vec<Draft>,
    ) -> Decode {
        Decode {
            request: sequence.id,
            position,
            first_token,
            token,
            drafts: self.likely(sequence, position, drafts),
        }
    }

    /// Those of the drafts after `position` that are likely enough, and fit the window and the answer.
    fn likely(&self, sequence: &Sequence, position: usize, drafts: Vec<Draft>) -> Vec<Draft> {
        let likely = drafts.into_iter().take_while(|draft| draft.probability >= self.settings.spec_min_p);
        likely.take(self.settings.spec_tokens.min(sequence.end_position() - position) - 1).collect()
    }

    /// How many drafts a window of this many steps can take, leaving a token and a row for each of `prefills`.
    fn room(&self, steps: usize, prefills: usize) -> usize {
        let geometry = &self.settings.geometry;
        // A small window is one CUDA graph. Drafts do not make it a large one, unless a request alone may have more.
        let mut limit = SMALL_WINDOW_TOKENS.max(self.settings.spec_tokens).min(self.most_tokens());
        if steps <= geometry.own_tokens {
            limit = limit.min(geometry.own_tokens);
        }
        limit.saturating_sub(steps + prefills)
    }

    /// Schedules each step with as many of its drafts as are worth their time and have pages.
    pub(super) fn schedule(
        &mut self,
        decodes: Vec<Decode>,
        prefills: usize,
        requests: &mut Requests,
    ) -> Vec<Scheduled> {
        let room = self.room(decodes.len(), prefills);
        let drafts: Vec<_> = decodes.iter().map(|decode| decode.drafts.clone()).collect();
        let sizes = if self.settings.spec_min_p == 0.0 {
            Cost::choose_all(&drafts, room)
        } else {
            self.cost.choose(&drafts, room)
        };
        let schedule = |(decode, size): (Decode, usize)| {
            let sequence = requests.running.get_mut(&decode.request)?;
            let end = requests.pool.grow(&mut sequence.table, decode.position + 1 + size);
            let tokens = std::iter::once(decode.token).chain(decode.drafts.iter().map(|draft| draft.token));
            let tokens = tokens.take(end - decode.position).collect();
            Some(sequence.schedule(decode.position, decode.first_token, tokens))
        };
        decodes.into_iter().zip(sizes).filter_map(schedule).collect()
    }
}
