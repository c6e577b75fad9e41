//! Pictures: each is encoded once, and none is mistaken for another.

use std::sync::Arc;

use terrace_ids::{Grid, WorkerId};
use terrace_interface::{Picture, PixelSource};
use terrace_protocol::Workspace;

use super::*;
use crate::{Event, PoolLayout};

const GRID: Grid = Grid { rows: 7, columns: 10 };
const DAMAGED: u8 = 255;

#[derive(Debug)]
struct Seeded(u8);

impl PixelSource for Seeded {
    fn pixels(&self) -> Result<Vec<u8>, Error> {
        let pixels = toy::text(self.0.into(), GRID.tokens()).into_iter().map(|token| token as u8);
        if self.0 == DAMAGED { Err(Error::Invalid("damaged".into())) } else { Ok(pixels.collect()) }
    }
}

/// The tower's workspace lies over the first stage's one slot.
fn seeing(stages: usize) -> Settings {
    let picture_workspaces = vec![Workspace { offset: 0, bytes: 1024, tokens: 70 }];
    Settings { pools: vec![PoolLayout { picture_workspaces, ..PoolLayout::default() }], ..settings(stages) }
}

/// Each picture follows 20 tokens of text.
fn showing(seeds: &[u8]) -> Request {
    let mut request = sampled(1, 0, 12);
    for &seed in seeds {
        let start = request.prompt.len() + 20;
        request.prompt.extend([toy::text(0, 20), vec![0; GRID.tokens()]].concat());
        request.pictures.push(Picture {
            start,
            grid: GRID,
            hash: [seed; 32],
            source: Arc::new(Seeded(seed)),
        });
    }
    request.prompt.extend(toy::text(0, 5));
    request
}

/// The request of text alone that has the same answer.
fn spelled_out(seeds: &[u8]) -> Request {
    let mut request = showing(seeds);
    for picture in std::mem::take(&mut request.pictures) {
        request
            .prompt
            .splice(picture.positions(), picture.source.pixels().unwrap().into_iter().map(u32::from));
    }
    request
}

impl Rig {
    /// Returns the cached tokens, and the pictures that have been encoded so far.
    fn ask(&mut self, seeds: &[u8]) -> (usize, u64) {
        let id = self.submit(showing(seeds));
        self.run();
        (self.assert_answered(id, spelled_out(seeds)), self.status().requests.encoded_images)
    }
}

#[test]
fn pictures_of_equal_size_share_no_page_on_a_stage_or_parked() {
    let rig = &mut Rig::new(Settings { parked_pages: 16, ..seeing(1) }, 1);
    assert_eq!(
        [&[1, 2, 3], &[1, 2, 3], &[1, 2, 4], &[5, 2, 3]].map(|seeds| rig.ask(seeds)),
        [(0, 3), (274, 3), (128, 4), (0, 5)]
    );
    rig.kill(WorkerId::Stage(0), false);
    assert_eq!([&[1, 2, 4], &[1, 3, 4]].map(|seeds| rig.ask(seeds)), [(256, 5), (0, 5)]);
}

#[test]
fn a_tail_is_shared_only_up_to_a_picture_that_differs() {
    let rig = &mut Rig::new(seeing(1), 1);
    // The last picture starts at 290, and its request ends in the same page.
    assert_eq!([&[1, 2, 3, 4], &[1, 2, 3, 5]].map(|seeds| rig.ask(seeds).0), [0, 290]);
}

#[test]
fn the_least_recently_used_embeddings_go_but_never_those_that_are_needed() {
    let rig = &mut Rig::new(Settings { embedding_bytes: 2 * GRID.tokens(), ..seeing(1) }, 1);
    assert_eq!([1, 2, 1, 3, 1, 2].map(|seed| rig.ask(&[seed]).1), [1, 2, 2, 3, 3, 4]);
    let rig = &mut Rig::new(Settings { embedding_bytes: 0, ..seeing(1) }, 1);
    let ids = rig.submit_all([showing(&[1, 2, 3]), showing(&[4, 5])]);
    rig.run();
    rig.assert_answered(ids[0], spelled_out(&[1, 2, 3]));
    rig.assert_answered(ids[1], spelled_out(&[4, 5]));
}

#[test]
fn kills_and_cancels_change_no_answer_and_repeat_no_encoding() {
    const SEEDS: [&[u8]; 4] = [&[1, 2], &[2, 3, 1], &[], &[4]];
    for seed in 0..200 {
        let stages = 1 + seed as usize % 2;
        let rig = &mut Rig::new(Settings { parked_pages: seed as usize % 3 * 8, ..seeing(stages) }, seed);
        let doomed = rig.submit(showing(&[1, 4]));
        let (ids, failing) = (rig.submit_all(SEEDS.map(showing)), rig.submit(showing(&[DAMAGED])));
        for turn in 0..4 {
            (0..rig.below(25)).for_each(|_| _ = rig.step());
            match WorkerId::from_index(rig.below(2 + stages)) {
                _ if turn == seed % 4 => rig.handle(Event::Cancel(doomed)),
                worker => rig.kill(worker, false),
            }
        }
        rig.run();
        ids.into_iter().zip(SEEDS).for_each(|(id, seeds)| _ = rig.assert_answered(id, spelled_out(seeds)));
        assert_eq!(rig.outputs[&failing], [Output::Failed(Error::Invalid("damaged".into()))]);
        assert_eq!(rig.status().requests.encoded_images, 4, "seed {seed}");
        assert_eq!(
            rig.scheduler.residency().occupancy(WorkerId::Stage(0)).resident,
            1,
            "a slot is still lent"
        );
    }
}
