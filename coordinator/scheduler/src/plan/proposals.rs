//! What the draft layer is asked to propose in a window.

use terrace_ids::PAGE_TOKENS;
use terrace_protocol::Drafting;

use crate::Settings;
use crate::draft::{Cost, Draft, Drafter, ProposalRates};
use crate::pipeline::{FirstToken, Scheduled};
use crate::requests::Requests;

/// While a first or a second proposal does not pay, one is still made now and then, to show whether that has changed:
/// in one of this many windows at most, and in at most this share of the time.
const TRIAL_EVERY_WINDOWS: u32 = 16;
const TRIAL_TIME_SHARE: f64 = 0.005;
/// If this share of an answer's tokens are common ones, proposing only those saves more than it loses.
const COMMON_SHARE: f32 = 0.95;
/// Every chance is above this.
const ALWAYS: f32 = -1.0;

/// Stand-ins for proposals that are yet to be made, with these rates for the first and for the deeper ones.
pub(super) fn expected(settings: &Settings, rates: [f32; 2], depth: usize) -> Vec<Draft> {
    let drafts = (0..depth).map(|index| Draft { token: 0, probability: rates[index.min(1)] });
    drafts.take_while(|draft| draft.probability >= settings.spec_min_p).collect()
}

#[derive(Default)]
pub(super) struct ProposalPlanner {
    windows_since_trial: u32,
}

impl ProposalPlanner {
    /// Sets `drafting` for each sequence that yields a new token, and gives it the pages for that.
    pub fn ask(
        &mut self,
        settings: &Settings,
        (drafter, cost): (&dyn Drafter, &Cost),
        sequences: &mut [Scheduled],
        requests: &mut Requests,
    ) {
        let yields_a_token = |scheduled: &&mut Scheduled| {
            scheduled.first_token != FirstToken::Prefill
                || scheduled.message.outputs == 1
                    && scheduled.positions().end == requests.running[&scheduled.request].tokens.len()
        };
        let with_rates = |scheduled| {
            let scheduled: &mut Scheduled = scheduled;
            Some((drafter.proposal_rates(scheduled.request)?, scheduled))
        };
        let asking: Vec<_> = sequences.iter_mut().filter(yields_a_token).filter_map(with_rates).collect();
        if asking.is_empty() {
            return;
        }
        // With `--spec 1` the one proposal can still be a guess.
        let most = (settings.spec_tokens - 1).max(settings.is_pipelined().into());
        let worth =
            cost.worth(&Vec::from_iter(asking.iter().map(|(rates, _)| expected(settings, rates.mean, most))));
        let feeds_guesses =
            settings.is_pipelined() && asking.iter().any(|(rates, _)| rates.mean[0] >= settings.spec_min_p);
        let paying = worth.depth.max(feeds_guesses.into());
        let is_trial = paying < 2 && self.windows_since_trial == 0;
        self.windows_since_trial += 1;
        if self.windows_since_trial >= TRIAL_EVERY_WINDOWS.max((cost.proposing() / TRIAL_TIME_SHARE) as u32) {
            self.windows_since_trial = 0;
        }

        for (ProposalRates { mean, by_class, common_share }, scheduled) in asking {
            let is_forced = settings.spec_min_p == 0.0;
            let (depth, deepen_above) = match paying {
                _ if is_forced => (most, ALWAYS),
                _ if is_trial => (most.min(paying + 1), ALWAYS),
                0 => continue,
                _ => (most, worth.proposing / mean[1]),
            };
            let sequence = requests.running.get_mut(&scheduled.request).expect("it is scheduled");
            let (end, last) = (scheduled.positions().end, settings.context_tokens);
            let further =
                requests.pool.grow(&mut sequence.table, last.min(end + depth.saturating_sub(1))) - end;
            let pages = &sequence.table.pages[..(end + further).div_ceil(PAGE_TOKENS)];
            scheduled.message.pages = pages.iter().map(|page| page.0).collect();
            scheduled.message.drafting = (depth > 0).then(|| Drafting {
                depth: further as u32 + 1,
                acceptance: by_class
                    .iter()
                    .map(|&rate| if rate < settings.spec_min_p { 0.0 } else { rate })
                    .collect(),
                deepen_above,
                verify_above: if is_forced { ALWAYS } else { worth.verifying },
                common_tokens: !is_forced && common_share >= COMMON_SHARE,
            });
        }
    }
}
