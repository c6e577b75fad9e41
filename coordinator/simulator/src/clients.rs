//! Clients that come, read and sometimes leave.

use terrace_ids::PAGE_TOKENS;
use terrace_interface::Output;
use terrace_scheduler::{RequestId, Scheduler};

use crate::random::Random;
use crate::scenario::{Scenario, request};
use crate::violation::{Checked, Violation};

pub struct Answer {
    id: RequestId,
    request: usize,
    pub outputs: Vec<Output>,
    is_cancelled: bool,
}

impl Answer {
    fn is_open(&self) -> bool {
        !self.is_cancelled
            && !matches!(self.outputs.last(), Some(Output::Finished { .. } | Output::Failed(_)))
    }
}

pub struct Clients {
    waiting: Vec<usize>,
    cancellations: usize,
    pub answers: Vec<Answer>,
    /// Answers that ended before an earlier request had its first token.
    pub overtakers: u64,
    /// Cached tokens beyond the last full page.
    pub tail_tokens: u64,
}

impl Clients {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            waiting: scenario.requests.clone(),
            cancellations: scenario.cancellations,
            answers: Vec::new(),
            overtakers: 0,
            tail_tokens: 0,
        }
    }

    pub fn can_submit(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn submit(&mut self, scheduler: &mut Scheduler) {
        let number = self.waiting.remove(0);
        let id = scheduler.submit(request(number)).expect("the request is valid, and the queue has room");
        self.answers.push(Answer { id, request: number, outputs: Vec::new(), is_cancelled: false });
    }

    pub fn may_cancel(&self) -> bool {
        self.cancellations > 0 && !self.answers.is_empty()
    }

    /// Its answer may have ended already.
    pub fn cancel(&mut self, random: &mut Random) -> RequestId {
        self.cancellations -= 1;
        let index = random.below(self.answers.len());
        self.answers[index].is_cancelled = true;
        self.answers[index].id
    }

    pub fn receive(&mut self, id: RequestId, output: Output) {
        if let Output::Cached { tokens } = output {
            self.tail_tokens += (tokens % PAGE_TOKENS) as u64;
            return;
        }
        if matches!(output, Output::Finished { .. }) {
            let is_passed = |other: &Answer| other.id < id && other.is_open() && other.outputs.is_empty();
            self.overtakers += u64::from(self.answers.iter().any(is_passed));
        }
        let answer = self.answers.iter_mut().find(|answer| answer.id == id).expect("a known request");
        assert!(!answer.is_cancelled, "{output:?} came for a cancelled request");
        answer.outputs.push(output);
    }

    pub fn are_served(&self) -> bool {
        !self.can_submit() && !self.answers.iter().any(Answer::is_open)
    }

    /// Each answer must be its request's undisturbed one, or if it was cancelled, the start of that.
    pub fn compare(&self, undisturbed: &[Vec<Output>]) -> Checked {
        for &Answer { request, ref outputs, .. } in &self.answers {
            let expected = |index| undisturbed[request].get(index);
            if let Some(index) = (0..outputs.len()).find(|&index| outputs.get(index) != expected(index)) {
                let (found, expected) =
                    (Box::new(outputs[index].clone()), Box::new(expected(index).cloned()));
                return Err(Violation::Answer { request, index, found, expected });
            }
        }
        Ok(())
    }
}
