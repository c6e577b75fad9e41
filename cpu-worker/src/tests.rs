use terrace_board::{Forecast, Geometry, Help, Job, Mailbox, MemoryFile, Order, Posting};
use terrace_format::random::random_values;
use terrace_format::{Block, quantize};
use terrace_ids::Place;
use terrace_model::synthetic::{Architecture, Mix, Synthetic};
use terrace_protocol::Move;
use terrace_scalar::{assert_same_bits, expert};

use super::*;

const PLACE_BYTES: u64 = 1 << 20;
const PLACES: u64 = 12;

fn settings() -> Synthetic {
    Synthetic { mix: Mix::EveryType, layers: 2, experts: 6, ..Synthetic::new(Architecture::Qwen3Moe) }
}

fn empty_store() -> Arc<Store> {
    let file = tempfile::NamedTempFile::new().unwrap();
    settings().write(file.path()).unwrap();
    let memory = Memory::private((PLACES * PLACE_BYTES) as usize).unwrap();
    Arc::new(Store::new(Model::open(file.path()).unwrap(), memory))
}

fn from_file(expert: u32, to: Place) -> Move {
    Move { expert, from: Place::File.word(), to: to.word() }
}

/// Serves an order of two tokens, whose eight (token, expert) pairs go to the bank's six experts.
fn fill(store: &Arc<Store>, bank: usize, x: &[f32], place_of: impl Fn(u32) -> Place) -> Result<Vec<f32>> {
    let job = |expert: u32| {
        let (first, count) = if expert < 2 { (2 * expert, 2) } else { (expert + 2, 1) };
        Job { expert, place: place_of(expert).word(), first, count }
    };
    let (mut blocks, mut rows) = (vec![Block::default(); x.len() / 32], vec![f32::NAN; 4 * x.len()]);
    quantize(x, &mut blocks);
    let (jobs, pairs) = (&[0, 1, 2, 3, 4, 5].map(job), &[0, 4, 1, 5, 2, 3, 6, 7]);
    let order = Order {
        bank,
        tokens: 2,
        experts_used: 4,
        jobs,
        pairs,
        blocks: bytemuck::cast_slice(&blocks),
        floats: x,
        rows: &mut rows,
        progress: &Default::default(),
    };
    Orders::new(Arc::clone(store), Level::best(), &Threads::unpinned(2))?.fill(order)?;
    Ok(rows)
}

fn reference(model: &Model, bank: usize, number: usize, x: &[f32]) -> Vec<f32> {
    let experts = &model.sources().banks[bank].experts;
    let matrices = experts.matrices(number).map(|matrix| matrix.bytes().unwrap());
    expert(experts.layout, matrices.each_ref().map(Vec::as_slice), &experts.biases(number).unwrap(), x)
}

#[test]
fn rows_are_the_same_from_the_store_and_from_the_file() {
    let (store, hidden) = (empty_store(), settings().hidden);
    let place = |number: u32| Place::Ram((PLACES - 1 - u64::from(number)) * PLACE_BYTES);
    store.load(&(0..12).map(|number| from_file(number, place(number))).collect::<Vec<_>>()).unwrap();
    let x = random_values(2 * hidden, 1);
    for bank in 0..2 {
        let row = |(pair, number)| reference(&store.model, bank, number, &x[pair / 4 * hidden..][..hidden]);
        let expected: Vec<f32> = [0, 1, 2, 3, 0, 1, 4, 5].into_iter().enumerate().flat_map(row).collect();
        for in_ram in [0, 1, 6] {
            let place_of =
                |expert| if expert < in_ram { place(6 * bank as u32 + expert) } else { Place::File };
            let rows = fill(&store, bank, &x, place_of).unwrap();
            assert_same_bits(&rows, &expected, format!("bank {bank}, {in_ram} experts in RAM"));
        }
    }
}

#[test]
fn places_that_it_cannot_reach_are_errors() {
    let (store, x) = (empty_store(), random_values(2 * settings().hidden, 1));
    let past_the_end = Place::Ram(PLACES * PLACE_BYTES - 1024);
    let outcomes = [
        (store.load(&[from_file(0, past_the_end)]), "outside a store"),
        (store.load(&[from_file(12, Place::Ram(0))]), "no expert 12"),
        (store.load(&[from_file(0, Place::Slot(0))]), "cannot move expert 0"),
        (fill(&store, 0, &x, |_| past_the_end).map(drop), "outside a store"),
        (fill(&store, 0, &x, |_| Place::Peer(0)).map(drop), "cannot read an expert"),
    ];
    for (outcome, words) in outcomes {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

/// A helper that also acts as the stage: it posts orders and forecasts from `idle`, and records those it receives.
struct Script<'a> {
    mailbox: Mailbox<'a>,
    idle_calls: usize,
    heard: &'a mut Vec<String>,
}

impl Script<'_> {
    fn forecast(&self, bank: usize, offset: u64) {
        self.mailbox.post_forecast(1, bank, &[Place::Ram(offset).word()]);
    }

    fn order(&self, bank: usize) {
        // SAFETY: the last order was served before this call.
        unsafe { self.mailbox.post(1, bank, &Posting { bank, tokens: 1, ..Posting::default() }) };
    }
}

impl Help for Script<'_> {
    fn fill(&mut self, order: Order<'_>) -> Result<u64> {
        self.heard.push(format!("order {}", order.bank));
        anyhow::ensure!(order.bank < 3, "the end");
        Ok(0)
    }

    fn expect(&mut self, forecast: &Forecast) {
        self.heard.push(format!("forecast {} {:?}", forecast.bank(), forecast.offsets().collect::<Vec<_>>()));
    }

    fn idle(&mut self) -> bool {
        self.idle_calls += 1;
        match self.idle_calls {
            1 => {
                self.order(0);
                self.forecast(1, 1024);
            }
            10 => {
                self.forecast(2, 2048);
                self.order(2);
            }
            20 => self.order(3),
            _ => {}
        }
        true
    }
}

#[test]
fn a_forecast_is_heard_once_unless_its_order_has_come() {
    let geometry = Geometry {
        stages: 1,
        banks: 4,
        exchanges: 4,
        hidden: 32,
        experts: 1,
        experts_used: 1,
        window_tokens: 1,
        own_tokens: 1,
        small_tokens: 1,
        cpu_pairs: 0,
        float_inputs: 1,
        ..bytemuck::Zeroable::zeroed()
    };
    let bulk = MemoryFile::new("bulk").unwrap();
    let board = Board::create(geometry, &MemoryFile::new("control").unwrap(), &bulk).unwrap();
    let (mailbox, mut heard) = (board.mailbox(0, 1, Helper::Cpu), Vec::new());
    mailbox.open();
    board.help(Helper::Cpu, false, Script { mailbox, idle_calls: 0, heard: &mut heard }).unwrap_err();
    assert_eq!(heard, ["order 0", "forecast 1 [1024]", "order 2", "order 3"]);
}
