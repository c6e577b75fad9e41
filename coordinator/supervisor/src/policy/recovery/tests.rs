use super::*;

const PRIMARY: WorkerId = WorkerId::Stage(0);
const PEER: WorkerId = WorkerId::Peer;

/// A policy and its clock.
struct Rig {
    recovery: Recovery,
    now: Duration,
}

impl Rig {
    fn starting() -> Self {
        let mut rig = Self { recovery: Recovery::new([PRIMARY, PEER]), now: Duration::ZERO };
        assert_eq!(rig.wait(Duration::ZERO), [Action::Start(PEER), Action::Start(PRIMARY)]);
        rig
    }

    fn serving() -> Self {
        let mut rig = Self::starting();
        rig.tell(PRIMARY, Event::Ready);
        rig.tell(PEER, Event::Ready);
        assert_eq!(rig.recovery.health(), Health::Ready);
        rig
    }

    fn tell(&mut self, worker: WorkerId, event: Event) -> Vec<Action> {
        self.recovery.handle(self.now, worker, event);
        std::iter::from_fn(|| self.recovery.poll_action()).collect()
    }

    fn wait(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        self.recovery.tick(self.now);
        std::iter::from_fn(|| self.recovery.poll_action()).collect()
    }

    /// Kills the worker. Returns its back-off in milliseconds, or what was decided instead of a start.
    fn kill(&mut self, worker: WorkerId) -> Result<u128, Action> {
        let (killed_at, mut actions) = (self.now, self.tell(worker, killed()));
        loop {
            match actions.pop() {
                Some(Action::Start(_)) => return Ok((self.now - killed_at).as_millis()),
                Some(end @ (Action::GiveUp(_) | Action::LeaveOut(_))) => return Err(end),
                _ => actions = self.wait(Duration::from_millis(50)),
            }
        }
    }

    fn kill_and_recover(&mut self, worker: WorkerId) -> Result<u128, Action> {
        self.kill(worker).inspect(|_| drop(self.tell(worker, Event::Ready)))
    }
}

fn killed() -> Event {
    Event::Exited(Exit { text: "was killed".into(), by_itself: false })
}

#[test]
fn a_lost_worker_is_started_again_only_once_it_is_reaped() {
    let mut rig = Rig::serving();
    let lost = Event::Lost(Cause::Fault("illegal address".into()));
    assert_eq!(rig.tell(PRIMARY, lost), [Action::Kill(PRIMARY)]);
    assert_eq!(rig.tell(PRIMARY, Event::Lost(Cause::Gone)), []);
    assert_eq!(rig.wait(Duration::from_secs(5)), []);
    assert_eq!((rig.recovery.health(), rig.recovery.state_name(PRIMARY)), (Health::Recovering, "restarting"));
    let report = "primary faulted: illegal address".into();
    let reaped = Action::Reaped { worker: PRIMARY, by_itself: true, report };
    assert_eq!(rig.tell(PRIMARY, killed()), [reaped, Action::Start(PRIMARY)]);
    rig.tell(PRIMARY, Event::Ready);
    assert_eq!((rig.recovery.health(), rig.recovery.restarts(PRIMARY)), (Health::Ready, 1));
}

#[test]
fn a_stage_that_cannot_come_back_is_given_up_after_growing_waits() {
    let mut rig = Rig::serving();
    let waits: Vec<_> = (0..8).map(|_| rig.kill(PRIMARY).unwrap()).collect();
    assert_eq!(waits, [0, 50, 100, 200, 400, 800, 1600, 1600]);
    assert_eq!(rig.kill(PRIMARY), Err(Action::GiveUp("primary was killed (9 failures in a row)".into())));
    assert_eq!(rig.recovery.health(), Health::Failed);
}

#[test]
fn a_stage_that_comes_back_but_never_gets_on_is_given_up_too() {
    let mut rig = Rig::serving();
    let recoveries =
        std::iter::repeat_with(|| rig.kill_and_recover(PRIMARY)).take(100).take_while(Result::is_ok);
    assert_eq!(recoveries.count() as u32, MAX_FAILURES - 1);
}

#[test]
fn progress_calm_and_a_culprit_each_clear_the_back_off() {
    let clearings: [fn(&mut Rig) -> Vec<Action>; 3] = [
        |rig| rig.tell(PRIMARY, Event::Progress),
        |rig| rig.wait(CALM),
        |rig| rig.tell(PRIMARY, Event::Excused),
    ];
    let mut rig = Rig::serving();
    for clear in clearings.into_iter().cycle().take(50) {
        assert_eq!([0, 1, 2].map(|_| rig.kill_and_recover(PRIMARY).unwrap()), [0, 50, 100]);
        clear(&mut rig);
    }
}

#[test]
fn a_peer_that_keeps_failing_is_left_out_until_it_is_asked_for() {
    let mut rig = Rig::serving();
    (1..MAX_TRIES).for_each(|_| assert!(rig.kill_and_recover(PEER).is_ok()));
    assert!(matches!(rig.kill(PEER), Err(Action::LeaveOut(_))));
    assert_eq!((rig.recovery.health(), rig.recovery.state_name(PEER)), (Health::Degraded, "failed"));
    assert_eq!(rig.wait(CALM), []);
    rig.recovery.revive(rig.now, PEER);
    assert_eq!(rig.recovery.poll_action(), Some(Action::Start(PEER)));
    rig.tell(PEER, Event::Ready);
    assert_eq!(rig.recovery.health(), Health::Ready);
}

#[test]
fn restarts_on_purpose_are_no_failures() {
    let mut rig = Rig::serving();
    for _ in 0..2 * MAX_FAILURES {
        rig.tell(PRIMARY, Event::Lost(Cause::Asked));
        assert_eq!(rig.kill_and_recover(PRIMARY), Ok(0));
    }
}

#[test]
fn a_refusal_is_final_at_the_first_start_only() {
    let refusal = || Event::Lost(Cause::Refused("out of memory".into()));
    let mut rig = Rig::starting();
    assert_eq!(rig.kill(PRIMARY), Ok(0));
    assert_eq!(rig.tell(PRIMARY, refusal()), [Action::Kill(PRIMARY)]);
    assert_eq!(rig.kill(PRIMARY), Err(Action::GiveUp("out of memory".into())));

    let mut rig = Rig::serving();
    rig.kill(PRIMARY).unwrap();
    rig.tell(PRIMARY, refusal());
    assert_eq!(rig.kill(PRIMARY), Ok(50));
}

#[test]
fn a_process_that_cannot_be_killed_ends_the_service_unless_it_is_the_peer() {
    let mut rig = Rig::serving();
    rig.tell(PEER, Event::Lost(Cause::Stopped));
    assert_eq!(rig.wait(REAP_PATIENCE), []);
    rig.tell(PRIMARY, Event::Lost(Cause::Stopped));
    assert!(matches!(rig.wait(REAP_PATIENCE)[..], [Action::GiveUp(_)]));
}
