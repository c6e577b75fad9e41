//! The choice of drafts, on machines that are only costs.

use terrace_protocol::Report;

use super::{Cost, Draft, WindowTokens};

/// One request's decode, in which a window of one token takes a millisecond.
struct Machine {
    cost: Cost,
    /// What an accepted and a rejected draft add.
    token_costs: [f64; 2],
    /// That a draft is right, if those before it are.
    chance: f32,
    /// A window's time varies evenly by up to this share.
    noise: f64,
    random: u64,
    /// Those that counted so far, and their milliseconds.
    tokens: usize,
    time: f64,
}

impl Machine {
    fn new(token_costs: [f64; 2]) -> Self {
        Self { cost: Cost::default(), token_costs, chance: 0.7, noise: 0.0, random: 1, tokens: 0, time: 0.0 }
    }

    /// One that has run windows of several sizes, each after this gap.
    fn measured(token_cost: f64, gap_ns: u64) -> Self {
        let mut machine = Self::new([token_cost; 2]);
        [0, 0, 3, 1].repeat(50).into_iter().for_each(|drafts| machine.run(drafts, 1.0, Some(gap_ns)));
        machine
    }

    fn uniform(&mut self) -> f64 {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 40) as f64 / f64::from(1 << 24)
    }

    fn run(&mut self, drafts: usize, slowdown: f64, gap_ns: Option<u64>) {
        let accepted = (0..drafts).take_while(|_| self.uniform() < self.chance.into()).count();
        let (rejected, [right, wrong]) = (drafts - accepted, self.token_costs);
        let time = 1.0 + right * accepted as f64 + wrong * rejected as f64;
        let ns = 1e6 * time * slowdown * (1.0 + self.noise * (2.0 * self.uniform() - 1.0));
        self.cost.observe(WindowTokens { all: 1 + drafts, rejected }, ns as u64, &Report::default(), gap_ns);
        (self.tokens, self.time) = (self.tokens + 1 + accepted, self.time + time);
    }

    fn choice(&self, room: usize) -> usize {
        self.cost.choose(&[drafts(self.chance)], room)[0]
    }

    /// Runs a window for each slowdown, with the drafts that the cost chooses of up to `room`, and returns their numbers.
    fn decode(&mut self, room: usize, slowdowns: impl IntoIterator<Item = f64>) -> Vec<usize> {
        let window = |slowdown| {
            let drafts = self.choice(room);
            self.run(drafts, slowdown, None);
            drafts
        };
        slowdowns.into_iter().map(window).collect()
    }

    /// The same if every other window has nothing to draft, which is not among those returned.
    fn decode_in_turns(&mut self, slowdowns: impl IntoIterator<Item = f64>) -> Vec<usize> {
        let window = |(index, slowdown): (usize, f64)| self.decode(7 * (index % 2), [slowdown])[0];
        let sizes = Vec::from_iter(slowdowns.into_iter().enumerate().map(window));
        sizes.into_iter().skip(1).step_by(2).collect()
    }

    /// The expected tokens a millisecond with the best fixed number of drafts.
    fn best_speed(&self, room: usize) -> f64 {
        let speed = |drafts: usize| {
            let accepted: f64 = (1..=drafts as i32).map(|depth| f64::from(self.chance).powi(depth)).sum();
            (1.0 + accepted)
                / (1.0 + self.token_costs[0] * accepted + self.token_costs[1] * (drafts as f64 - accepted))
        };
        (0..=room).map(speed).fold(0.0, f64::max)
    }
}

fn drafts(probability: f32) -> Vec<Draft> {
    vec![Draft { token: 0, probability }; 7]
}

fn steady(windows: usize) -> Vec<f64> {
    vec![1.0; windows]
}

fn with_drafts(sizes: &[usize]) -> usize {
    sizes.iter().filter(|&&drafts| drafts > 0).count()
}

#[test]
fn dearer_tokens_make_shorter_drafts() {
    assert_eq!([0.02, 0.3, 0.8].map(|token_cost| Machine::measured(token_cost, 0).choice(7)), [7, 2, 0]);
}

#[test]
fn room_goes_to_the_likelier_request() {
    assert_eq!(Machine::measured(0.05, 0).cost.choose(&[drafts(0.6), drafts(0.99)], 8), [1, 7]);
}

#[test]
fn a_small_gain_does_not_pay_for_round_trips() {
    let waits =
        |gap_ns| Machine::measured(0.3, gap_ns).cost.favours_waiting(&[Vec::new()], &[drafts(0.4)], 7);
    assert_eq!([0, 200_000].map(waits), [true, false]);
}

#[test]
fn dearer_draft_passes_make_fewer_proposals() {
    let depth = |proposing_ns| {
        let mut cost = Machine::measured(0.1, 0).cost;
        let report =
            Report { draft_ns: proposing_ns, proposing_ns, proposing_passes: 1, ..Report::default() };
        let tokens = WindowTokens { all: 1, rejected: 0 };
        (0..50).for_each(|_| cost.observe(tokens, 1_000_000 + proposing_ns, &report, None));
        cost.worth(&[drafts(0.7)]).depth
    };
    assert_eq!([0, 200_000, 700_000].map(depth), [4, 2, 0]);
}

#[test]
fn a_proposal_is_verified_from_the_chance_at_which_it_breaks_even() {
    let mut machine = Machine::new([0.2, 1.5]);
    [0, 1, 3].repeat(800).into_iter().for_each(|drafts| machine.run(drafts, 1.0, None));
    // With no other draft, p tokens must outweigh a time of 0.2 p + 1.5 (1 - p).
    let verifying = machine.cost.worth(&[Vec::new()]).verifying;
    assert!((verifying - 1.5 / 2.3).abs() < 0.01, "{verifying}");
}

#[test]
fn speed_is_near_the_best_in_noisy_windows_whatever_right_and_wrong_drafts_cost() {
    const COSTS: [[f64; 2]; 6] = [[0.05, 0.05], [0.36, 0.5], [0.6, 0.75], [0.2, 1.5], [0.9, 0.9], [1.0, 1.3]];
    for (token_costs, room) in COSTS.into_iter().flat_map(|costs| [(costs, 1), (costs, 7)]) {
        for chance in [0.4, 0.7, 0.9] {
            let mut machine = Machine { chance, noise: 0.4, ..Machine::new(token_costs) };
            machine.decode(room, (1..=40_000).map(|window| if window % 300 == 0 { 20.0 } else { 1.0 }));
            let (speed, best) = (machine.tokens as f64 / machine.time, machine.best_speed(room));
            let label = format!("{token_costs:?}, {room} drafts at {chance}: {speed:.3}, of {best:.3}");
            println!("{label}");
            assert!(speed > 0.98 && speed > 0.95 * best, "{label}");
        }
    }
}

#[test]
fn a_slow_spell_is_not_blamed_on_its_larger_windows() {
    let mut machine = Machine::measured(0.1, 0);
    [7, 7, 7, 4].repeat(25).into_iter().for_each(|drafts| machine.run(drafts, 1.8, None));
    assert_eq!(machine.choice(7), Machine::measured(0.1, 0).choice(7));
}

#[test]
fn one_slow_window_never_stops_drafts() {
    for (slow, slowdown) in (0..40).flat_map(|slow| [(slow, 2.0), (slow, 5000.0)]) {
        let slowdowns = (0..80).map(|index| if index == slow { slowdown } else { 1.0 });
        let sizes = Machine::new([0.1; 2]).decode_in_turns(slowdowns);
        // If the first measured window with drafts takes twice as long, that passes for their cost.
        let fewest = if (slow, slowdown) == (5, 2.0) { 1 } else { 2 };
        assert!(
            sizes.iter().all(|&drafts| drafts >= fewest) && sizes.last() == Some(&4),
            "{slow}: {sizes:?}"
        );
    }
}

#[test]
fn dear_drafts_are_given_up_and_tried_seldom_until_they_are_cheap() {
    let mut machine = Machine::measured(1.0, 0);
    let dear = with_drafts(&machine.decode(7, steady(4000)));
    assert!((10..=20).contains(&dear), "{dear}");
    machine.token_costs = [0.1; 2];
    assert_eq!(with_drafts(&machine.decode(7, steady(800))[400..]), 400);
}

#[test]
fn drafts_that_are_dear_from_the_start_are_soon_given_up() {
    let mut machine = Machine::new([1.0; 2]);
    let dear = machine.decode_in_turns(steady(4000));
    let (first, later) = (with_drafts(&dear[..50]), with_drafts(&dear[50..]));
    assert!(first <= 7 && (10..=20).contains(&later), "{first}, then {later}");
    machine.token_costs = [0.1; 2];
    assert_eq!(with_drafts(&machine.decode_in_turns(steady(800))[200..]), 200);
}

#[test]
fn drafts_of_one_size_are_given_up_once_they_are_dear() {
    let mut machine = Machine::measured(0.1, 0);
    assert!(with_drafts(&machine.decode(1, steady(2000))) > 1950);
    machine.token_costs = [1.0; 2];
    assert!(with_drafts(&machine.decode(1, steady(1000))[500..]) < 25);
}
