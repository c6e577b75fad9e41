//! Requests that share windows, the queue and the KV pool.

use terrace_board::Geometry;
use terrace_ids::WorkerId;
use terrace_interface::{Error, Finish, KvUse, Output, PrefillProgress, Request};

use super::{Rig, greedy, sampled, settings};
use crate::{Event, Settings};

#[test]
fn an_answer_ends_at_its_limit_a_stop_token_or_the_context() {
    let mut rig = Rig::new(settings(1), 1);
    let stopping = || Request { stop_tokens: (0..6).collect(), ..greedy(2, 9, 400) };
    rig.serve(|| [greedy(1, 1, 1), stopping(), greedy(3, 500, 100), greedy(4, 512, 0)]);
    let outputs: Vec<_> = rig.outputs.values().collect();
    assert!(matches!(outputs[1].last(), Some(Output::Finished { reason: Finish::Stop, .. })));
    assert_eq!([0, 2, 3].map(|index| outputs[index].len() - 1), [1, 12, 0]);
}

#[test]
fn a_prompt_is_scored_a_few_rows_at_a_time() {
    let scored =
        |seed, tokens, max_tokens| Request { prompt_logprobs: true, ..sampled(seed, tokens, max_tokens) };
    let mut rig = Rig::new(settings(2), 1);
    rig.serve(|| [scored(1, 200, 5), scored(2, 512, 0), scored(3, 1, 0), scored(4, 2, 0), greedy(5, 20, 50)]);
    rig.serve(|| [scored(1, 200, 5)]);
}

#[test]
fn decoding_requests_share_their_windows_up_to_the_limit() {
    let mut rig = Rig::new(Settings { parallel: 3, spec_tokens: 1, ..settings(1) }, 1);
    rig.serve(|| [greedy(1, 5, 60), sampled(2, 5, 60), greedy(3, 5, 60), sampled(4, 5, 10)]);
    assert_eq!(rig.records.iter().map(|record| record.requests).max(), Some(3));
    let status = rig.status();
    assert!(status.windows.total < 80, "{status:?}");
    assert_eq!((status.requests.prompt_tokens, status.requests.generated_tokens), (20, 190));
    assert_eq!(status.experts.hits, 20 + 190 - 4);
}

#[test]
fn a_full_queue_refuses_and_a_cancelled_request_frees_its_place() {
    let mut rig = Rig::new(Settings { parallel: 1, queue_limit: 2, ..settings(1) }, 1);
    let ids = rig.submit_all([greedy(1, 400, 9), greedy(2, 9, 9), greedy(3, 9, 9)]);
    assert_eq!(rig.scheduler.submit(greedy(4, 9, 9)), Err(Error::QueueFull { limit: 2 }));
    assert_eq!((rig.status().requests.running, rig.status().requests.queued), (1, 2));
    rig.handle(Event::Cancel(ids[1]));
    rig.handle(Event::Cancel(ids[0]));
    rig.serve(|| [greedy(4, 9, 9)]);
    rig.assert_answered(ids[2], greedy(3, 9, 9));
    assert!(rig.outputs[&ids[0]].is_empty() && rig.outputs[&ids[1]].is_empty());
    assert_eq!((rig.status().requests.cancelled, rig.records[0].aborted), (2, true));
}

#[test]
fn a_long_prefill_leaves_decoding_a_token_in_every_window_and_time_of_their_own() {
    let mut rig = Rig::new(Settings { spec_tokens: 1, ..settings(1) }, 1);
    let decoding = rig.submit(greedy(1, 5, 200));
    let long = rig.submit(greedy(2, 480, 1));
    rig.run_until(|rig| !rig.outputs[&long].is_empty());
    let chunks = rig.records.iter().filter(|record| record.prefill_tokens > 5).count();
    assert_eq!(rig.outputs[&decoding].len(), rig.records.len());
    assert!(chunks >= 10 && rig.records.len() >= 2 * chunks, "{:?}", rig.window_sizes());
}

#[test]
fn the_last_chunk_is_never_just_above_the_cpu_limit() {
    for (prompt_tokens, chunks) in
        [(48, vec![48]), (60, vec![48, 12]), (66, vec![33, 33]), (114, vec![48, 33, 33])]
    {
        let mut rig = Rig::new(settings(1), 1);
        rig.serve(|| [greedy(1, prompt_tokens, 1)]);
        assert_eq!(rig.window_sizes(), chunks);
    }
}

#[test]
fn windows_of_one_token_still_serve_everyone() {
    let geometry = Geometry { window_tokens: 1, output_rows: 1, ..settings(1).geometry };
    Rig::new(Settings { geometry, ..settings(1) }, 1).serve(|| [greedy(1, 30, 30), sampled(2, 30, 30)]);
}

#[test]
fn when_pages_run_out_the_later_request_is_replayed() {
    let mut rig = Rig::new(Settings { kv_pages: 4, ..settings(1) }, 1);
    rig.serve(|| [greedy(1, 100, 300), sampled(2, 100, 300)]);
    let prefill_tokens: usize = rig.records.iter().map(|record| record.prefill_tokens).sum();
    assert!(prefill_tokens > 300, "{prefill_tokens} tokens were prefilled");
}

#[test]
fn a_second_turn_reuses_the_pages_of_the_first_until_a_stage_is_lost() {
    let mut rig = Rig::new(settings(2), 1);
    let first = rig.submit(sampled(1, 250, 20));
    rig.run();
    let mut prompt = sampled(1, 250, 20).prompt;
    prompt.extend(rig.outputs[&first].iter().filter_map(|output| match output {
        Output::Token { id, .. } => Some(*id),
        _ => None,
    }));
    let ask = |rig: &mut Rig, tokens: usize| {
        let request = || Request { prompt: prompt[..tokens].to_vec(), ..sampled(2, 0, 20) };
        let id = rig.submit(request());
        rig.run();
        rig.assert_answered(id, request())
    };
    // A prompt's last token always runs, since its logits are needed.
    assert_eq!([270, 257, 256, 100].map(|tokens| ask(&mut rig, tokens)), [269, 256, 128, 0]);
    assert_eq!(rig.status().requests.cached_tokens, 653);
    rig.kill(WorkerId::Stage(1), false);
    assert_eq!([270, 270].map(|tokens| ask(&mut rig, tokens)), [0, 269]);
}

#[test]
fn the_status_shows_prefill_progress_and_kv_use() {
    let mut rig = Rig::new(settings(1), 1);
    let id = rig.submit(greedy(1, 300, 20));
    rig.run_until(|rig| rig.records.len() == 2);
    assert_eq!(rig.status().prefills, [PrefillProgress { done_tokens: 96, total_tokens: 300 }]);
    rig.run_until(|rig| !rig.outputs[&id].is_empty());
    assert_eq!(rig.status().prefills, []);
    assert_eq!(rig.status().kv, KvUse { capacity_tokens: 2048, used_tokens: 384, cached_tokens: 0 });
    rig.run();
    assert_eq!(rig.status().kv, KvUse { capacity_tokens: 2048, used_tokens: 0, cached_tokens: 384 });
}
