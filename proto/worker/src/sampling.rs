//! Sampling on a stage: the sampler's parameters to and from the wire, and the tokens of a whole window.

use terrace_sampler::{self as sampler, NO_TOKEN, Row};

use crate::{Bias, Finished, Penalties, SamplingParams, Seen, SequenceMasks, TokenSet, Window, with_rows};

impl From<&sampler::SamplingParams> for SamplingParams {
    fn from(params: &sampler::SamplingParams) -> Self {
        let &sampler::SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = params;
        let biases =
            params.biases.iter().map(|&sampler::Bias { token, amount }| Bias { token, amount }).collect();
        let penalties = params.penalties.as_ref().map(|penalties| Penalties {
            repetition: penalties.repetition,
            presence: penalties.presence,
            frequency: penalties.frequency,
            prompt: Some(TokenSet { words: penalties.prompt.words.clone() }),
            seen: penalties.seen.iter().map(|&sampler::Seen { token, uses }| Seen { token, uses }).collect(),
        });
        Self { temperature, top_k, top_p, min_p, seed, biases, penalties }
    }
}

impl From<&SamplingParams> for sampler::SamplingParams {
    fn from(params: &SamplingParams) -> Self {
        let &SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = params;
        let biases =
            params.biases.iter().map(|&Bias { token, amount }| sampler::Bias { token, amount }).collect();
        let penalties = params.penalties.as_ref().map(|penalties| sampler::Penalties {
            repetition: penalties.repetition,
            presence: penalties.presence,
            frequency: penalties.frequency,
            prompt: sampler::TokenSet { words: penalties.prompt.clone().unwrap_or_default().words },
            seen: penalties.seen.iter().map(|&Seen { token, uses }| sampler::Seen { token, uses }).collect(),
        });
        Self { temperature, top_k, top_p, min_p, seed, biases, penalties }
    }
}

/// Samples the output rows of each sequence that has `sampling`, in order, until a token differs from its draft.
///
/// `finished` comes with each output row's argmax, and `row` gives that row's logits. Of the masks that have `arrived`,
/// only those for later windows are left.
pub fn sample_window<'a>(
    window: &Window,
    arrived: &mut Vec<SequenceMasks>,
    finished: &mut Finished,
    row: impl Fn(usize) -> Row<'a>,
) {
    let mut masks = vec![Vec::new(); window.sequences.len()];
    for due in arrived.extract_if(.., |masks| masks.window <= window.id).filter(|due| due.window == window.id)
    {
        if let Some(own) = masks.get_mut(due.sequence as usize) {
            own.extend(due.rows.into_iter().map(|TokenSet { words }| sampler::TokenSet { words }));
        }
    }
    finished.masked_rows = masks.iter().map(|own| own.len() as u32).collect();
    let tokens = &mut finished.tokens;
    for ((sequence, rows), masks) in with_rows(&window.sequences).zip(masks) {
        let Some(mut params) = sequence.sampling.as_ref().map(sampler::SamplingParams::from) else {
            continue;
        };
        let mut uncounted = None;
        for (index, next) in rows.clone().zip(sequence.tokens.len() - rows.len() + 1..) {
            if tokens[index] == NO_TOKEN {
                break;
            }
            uncounted.into_iter().for_each(|token| params.count(token));
            let position = sequence.position as usize + next;
            let mask = masks.get(index - rows.start);
            tokens[index] = sampler::sample(&params, row(index), mask, position).unwrap_or(NO_TOKEN);
            uncounted = Some(tokens[index]);
            if sequence.tokens.get(next) != uncounted.as_ref() {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ScheduledSequence;

    #[test]
    fn a_window_is_sampled_as_far_as_its_drafts_survive() {
        let logits: Vec<_> = (0..1000).map(|id| (id * 37 % 101) as f32 / 50.0).collect();
        let params = SamplingParams { temperature: 1.0, top_p: 1.0, seed: 5, ..SamplingParams::default() };
        let at = |position| sampler::sample(&(&params).into(), Row::new(&logits), None, position).unwrap();
        let sequence = |tokens: &[u32], outputs, is_sampled: bool| ScheduledSequence {
            position: 9,
            tokens: tokens.to_vec(),
            outputs,
            sampling: is_sampled.then(|| params.clone()),
            ..ScheduledSequence::default()
        };
        let sequences = vec![
            sequence(&[0, 0], 2, false),
            sequence(&[0, at(10), at(11) + 1, at(12)], 4, true),
            sequence(&[0, 0, 0], 0, true),
            sequence(&[0, at(10)], 2, true),
            sequence(&[0, 0, 0, 0], 1, true),
        ];
        let tokens = vec![1000, 1001, 1002, 1003, 1004, 1005, NO_TOKEN, 1007, 1008];
        let (window, mut finished) =
            (Window { sequences, ..Window::default() }, Finished { tokens, ..Finished::default() });
        sample_window(&window, &mut Vec::new(), &mut finished, |_| Row::new(&logits));
        assert_eq!(finished.tokens, [1000, 1001, at(10), at(11), 1004, 1005, NO_TOKEN, 1007, at(13)]);
    }

    #[test]
    fn a_mask_holds_for_its_own_window_sequence_and_row() {
        let sampling = Some(SamplingParams::default());
        let sequence =
            ScheduledSequence { tokens: vec![0, 1, 2], outputs: 3, sampling, ..ScheduledSequence::default() };
        let window = Window { id: 7, sequences: vec![sequence; 2], ..Window::default() };
        let masks = |window, sequence, rows: &[u32]| {
            let rows = rows.iter().map(|&word| TokenSet { words: vec![word] }).collect();
            SequenceMasks { window, sequence, rows }
        };
        let mut arrived = vec![masks(6, 0, &[0b100]), masks(8, 0, &[0b100]), masks(7, 1, &[0b1010, 0b100])];
        let mut finished = Finished { tokens: vec![0; 6], ..Finished::default() };
        sample_window(&window, &mut arrived, &mut finished, |_| Row::new(&[4.0, 3.0, 2.0, 1.0]));
        assert_eq!((finished.tokens, finished.masked_rows), (vec![0, 0, 0, 1, 2, 0], vec![0, 2]));
        assert_eq!(arrived, [masks(8, 0, &[0b100])]);
    }
}
