use anyhow::bail;
use terrace_board::{Backoff, Board, Geometry, Job, Memory, MemoryFile, Order, Posting};
use terrace_ids::{Helper, Place};

const GEOMETRY: Geometry = Geometry {
    stages: 2,
    peers: 1,
    banks: 3,
    exchanges: 4,
    hidden: 32,
    residual_width: 32,
    vocab: 10,
    experts: 4,
    experts_used: 2,
    window_tokens: 8,
    own_tokens: 4,
    small_tokens: 4,
    cpu_pairs: 0,
    float_inputs: 1,
    output_rows: 2,
};

/// The coordinator's board, and a worker's own mapping of it.
fn boards() -> (Board, Board) {
    let [control, bulk] = ["control", "bulk"].map(|name| MemoryFile::new(name).unwrap());
    let board = Board::create(GEOMETRY, &control, &bulk).unwrap();
    let attached = Board::attach(control.fd(), bulk.fd()).unwrap();
    (board, attached)
}

#[test]
fn an_order_crosses_two_mappings_and_a_bad_one_is_refused() {
    let (board, attached) = boards();
    let helper = std::thread::spawn(move || {
        let negate = |order: Order<'_>| {
            let [pair] = order.pairs else { bail!("one pair was sent") };
            let row = &mut order.rows[*pair as usize * 32..][..32];
            row.iter_mut().zip(order.floats).for_each(|(result, value)| *result = -value);
            Ok(0)
        };
        attached.help(Helper::Peer, true, negate).unwrap_err().to_string()
    });
    let (mailbox, values) = (board.mailbox(1, 5, Helper::Peer), [1.5; 32]);
    let job = Job { expert: 3, place: Place::Peer(0).word(), first: 0, count: 1 };
    let posting = Posting {
        bank: 1,
        tokens: 1,
        experts_used: 2,
        jobs: &[job],
        pairs: &[1],
        blocks: &[],
        floats: &values,
    };
    assert!(mailbox.doorbell().arm(5));
    mailbox.open();
    // SAFETY: this thread is the stage, and posts again only after the rows are dropped.
    unsafe {
        mailbox.post(5, 2, &posting);
        assert_eq!(mailbox.wait_rows(2, Backoff::new(true)).unwrap()[32..64], [-1.5; 32]);
        mailbox.post(5, 3, &Posting { bank: 2, pairs: &[2], ..posting });
    }
    assert_eq!(helper.join().unwrap(), "the order for bank 2 is out of range");
    assert!(!board.released(1, 5, Helper::Peer) && board.released(0, 5, Helper::Peer));
}

#[test]
fn an_abort_reaches_one_stage_and_one_window() {
    let (board, attached) = boards();
    board.abort(0, 4);
    let arms = |stage, window| attached.mailbox(stage, window, Helper::Cpu).doorbell().arm(window);
    assert_eq!([arms(0, 4), arms(1, 4), arms(0, 5), arms(0, 6)], [false, true, true, true]);
}

#[test]
fn reserved_memory_is_shared_between_mappings() {
    let file = MemoryFile::new("store").unwrap();
    file.reserve(5 << 20).unwrap();
    let (one, other) = (Memory::map(file.fd()).unwrap(), Memory::map(file.fd()).unwrap());
    // SAFETY: the two slices do not live at once.
    unsafe {
        one.slice_mut(5 << 20, 2).copy_from_slice(&[7u32, 8]);
        assert_eq!(other.slice::<u32>((5 << 20) - 4, 3), [0, 7, 8]);
    }
}

#[test]
fn places_survive_their_words() {
    for place in [Place::File, Place::Ram(0), Place::Slot(3 << 10), Place::Peer(((1 << 30) - 1) << 10)] {
        assert_eq!(Place::from_word(place.word()), place);
    }
}
