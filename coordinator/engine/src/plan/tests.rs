use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use terrace_ids::WorkerId;
use terrace_model::synthetic::{Architecture, DraftHead, Synthetic};
use terrace_model::{Model, Spec};
use terrace_program::{CacheElement, CacheKind};
use terrace_protocol::Loaded;

use super::cores::Role;
use super::footprint::StageNeeds;
use super::layout::split_by_weight;
use super::*;
use crate::{Bytes, CacheSize, Device, Kv, Machine, Settings, TestSettings, TokenLimit};

const PRIMARY: WorkerId = WorkerId::Stage(0);
const CARD_BYTES: u64 = 1 << 30;

/// Four layers of 16 experts.
static SPEC: LazyLock<Spec> = LazyLock::new(|| spec_of(Synthetic::new(Architecture::Qwen3Moe)));

fn spec_of(model: Synthetic) -> Spec {
    let file = tempfile::NamedTempFile::new().unwrap();
    model.write(file.path()).unwrap();
    Model::open(file.path()).unwrap().spec().clone()
}

fn machine(cores: usize) -> Machine {
    Machine { cores: (0..cores).collect(), kinds: vec![cores], may_pin: true, ram_bytes: 16 << 30 }
}

fn on(devices: &[Device]) -> Settings {
    Settings { devices: devices.into(), ..Settings::default() }
}

fn layout(settings: &Settings, cores: usize) -> Result<Layout> {
    layout_of(&SPEC, settings, cores)
}

/// Card 0 has `card_bytes`, and card 1 three times as much.
fn hardware(cores: usize, card_bytes: u64) -> Hardware {
    let card = |total_bytes| Card { name: "a card".into(), total_bytes, free_bytes: total_bytes };
    Hardware {
        cards: BTreeMap::from([(0, card(card_bytes)), (1, card(3 * card_bytes))]),
        machine: machine(cores),
    }
}

fn plan(spec: &Spec, settings: &Settings, hardware: &Hardware) -> Result<(Layout, Room)> {
    lay_out(settings, spec, &hardware.machine, &hardware.open(settings)?)
}

fn layout_of(spec: &Spec, settings: &Settings, cores: usize) -> Result<Layout> {
    Ok(plan(spec, settings, &hardware(cores, CARD_BYTES))?.0)
}

/// What the primary's requests can borrow.
fn least_pool_bytes(settings: &Settings) -> u64 {
    let layout = layout(settings, 16).unwrap();
    StageNeeds::new(&SPEC, settings.kv, &layout, &layout.parts[&PRIMARY]).unwrap().least_pool_bytes()
}

/// With `spare_bytes` of each card left over that and the reserve, once the workers have loaded.
fn memory(settings: &Settings, spare_bytes: u64) -> Result<MemoryPlan> {
    let layout = layout(settings, 16)?;
    let free_bytes = (settings.vram_reserve_mib << 20) + least_pool_bytes(settings) + spare_bytes;
    let loaded = Loaded { free_bytes, ..Loaded::default() };
    let loaded = layout.parts.keys().map(|&worker| (worker, loaded)).collect();
    Room::new(settings, &SPEC, &machine(16), &layout)?.fill(&layout, &loaded)
}

/// Threads, pinned cores, and whether it shares hardware.
fn cores_of(layout: &Layout, worker: WorkerId) -> (usize, Vec<usize>, bool) {
    let part = &layout.parts[&worker];
    (part.cores.threads, part.cores.pinned.clone(), part.shares_hardware)
}

#[test]
fn without_a_card_there_is_one_pool_and_one_copy_of_the_experts() {
    let settings = on(&[Device::Host]);
    let layout = layout(&settings, 4).unwrap();
    assert_eq!(cores_of(&layout, PRIMARY), (4, vec![0, 1, 2, 3], false));
    assert_eq!(cores_of(&layout, WorkerId::Cpu), (4, vec![], true));
    assert_eq!(layout.pull_shares, [Some(1.0)]);
    let plan = memory(&settings, 0).unwrap().experts;
    assert_eq!((plan.size(PRIMARY).places, plan.size(WorkerId::Cpu).places), (0, 64));
}

#[test]
fn a_card_leaves_two_cores_to_its_worker_and_the_coordinator() {
    let settings = on(&[Device::Card(0)]);
    assert_eq!(cores_of(&layout(&settings, 6).unwrap(), WorkerId::Cpu), (4, vec![0, 1, 2, 3], false));
    assert_eq!(cores_of(&layout(&settings, 2).unwrap(), WorkerId::Cpu), (1, vec![], true));
    let shared = layout(&Settings { peer_device: Some(Device::Card(0)), ..settings }, 16).unwrap();
    assert_eq!(
        [PRIMARY, WorkerId::Peer, WorkerId::Cpu].map(|id| shared.parts[&id].shares_hardware),
        [true, true, false]
    );
    assert!(!shared.parts[&PRIMARY].may_forecast);
}

#[test]
fn a_card_that_drives_a_display_does_not_spin_but_forecasts() {
    let (settings, hardware) = (on(&[Device::Card(0)]), hardware(6, CARD_BYTES));
    let mut opened = hardware.open(&settings).unwrap();
    opened.get_mut(&PRIMARY).unwrap().info.drives_display = true;
    let (layout, _) = lay_out(&settings, &SPEC, &hardware.machine, &opened).unwrap();
    assert!(layout.parts[&PRIMARY].shares_hardware && layout.parts[&PRIMARY].may_forecast);
}

#[test]
fn smt_siblings_feed_the_card_and_join_the_pool_only_if_they_help() {
    let machine = Machine { kinds: vec![6, 12], ..machine(12) };
    let pool = |helpful_cores| {
        let settings = Settings { helpful_cores, ..Settings::default() };
        let cores = super::cores::share(&machine, &[Role::Pool, Role::Card], &settings).remove(0);
        (cores.pinned, cores.oversubscribed)
    };
    assert_eq!([None, Some(12)].map(pool), [6, 10].map(|threads| ((0..threads).collect(), false)));
}

#[test]
fn busy_host_workers_get_cores_of_their_own() {
    let hosts = on(&[Device::Host; 2]);
    let resident = Settings { threads: Some(4), expert_cache: CacheSize::Percent(100.0), ..hosts.clone() };
    let split = layout(&resident, 8).unwrap();
    assert_eq!(cores_of(&split, PRIMARY), (4, vec![0, 1, 2, 3], false));
    assert_eq!(cores_of(&split, WorkerId::Stage(1)), (4, vec![4, 5, 6, 7], false));
    assert_eq!(cores_of(&layout(&resident, 7).unwrap(), PRIMARY), (4, vec![], true));
    let partial = layout(&Settings { expert_cache: CacheSize::Percent(25.0), ..hosts }, 6).unwrap();
    assert!(partial.parts.values().all(|part| part.cores.pinned.len() == 2));
}

#[test]
fn layers_are_split_by_memory_unless_the_user_says_where() {
    assert_eq!(split_by_weight(&[1.0; 12], &[1.0, 2.0, 1.0]), [3, 9]);
    assert_eq!(split_by_weight(&[1.0; 3], &[100.0, 1.0, 1.0]), [1, 2]);
    let cards = on(&[Device::Card(0), Device::Card(1)]);
    let first = |layer_split| {
        layout(&Settings { layer_split, ..cards.clone() }, 8)
            .map(|layout| layout.parts[&PRIMARY].layers.clone())
    };
    assert_eq!(first(vec![]).unwrap(), 0..1);
    assert_eq!(first(vec![3]).unwrap(), 0..3);
    assert!(first(vec![0]).is_err() && first(vec![4]).is_err());
    assert!(layout(&on(&[Device::Host; 5]), 8).is_err());
}

/// Two DeltaNet and two attention layers, and a draft layer if the settings want it.
fn hybrid(mut settings: Settings) -> (Spec, Result<Layout>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    Synthetic { draft: DraftHead::Random, experts: 4, ..Synthetic::new(Architecture::Qwen35Moe) }
        .write(file.path())
        .unwrap();
    settings.model = file.path().into();
    let spec = settings.open_model().unwrap().spec().clone();
    let layout = layout_of(&spec, &settings, 8);
    (spec, layout)
}

#[test]
fn the_draft_layer_stays_with_the_last_main_layer_and_moves_no_split() {
    let last = |spec, layer_split| {
        let (_, layout) = hybrid(Settings { spec, layer_split, ..on(&[Device::Host; 2]) });
        layout.ok().map(|layout| layout.parts[&WorkerId::Stage(1)].layers.clone())
    };
    assert_eq!(
        [last(1, vec![]), last(2, vec![]), last(2, vec![3]), last(2, vec![4])],
        [Some(2..4), Some(2..5), Some(3..5), None]
    );
}

#[test]
fn a_recurrent_layer_needs_states_and_no_pages() {
    let first_layer = |kv, parallel| {
        let settings = Settings { kv, parallel, layer_split: vec![1], ..on(&[Device::Host; 2]) };
        let (spec, Ok(layout)) = hybrid(settings.clone()) else { panic!("the layout was refused") };
        StageNeeds::new(&spec, kv, &layout, &layout.parts[&PRIMARY]).unwrap().caches().bytes()
            / spec.program.cache_bytes(CacheKind::State, 0..1, kv.into()) as u64
    };
    assert_eq!([first_layer(Kv::F32, 1), first_layer(Kv::Int8, 4)], [6, 12]);
}

#[test]
fn automatic_caches_fill_their_card_together() {
    let (spec, settings) =
        (large(24, 18), Settings { peer_device: Some(Device::Card(0)), ..with_context(4096) });
    let (layout, plan) = small_card(&spec, &settings);
    let least_bytes =
        StageNeeds::new(&spec, settings.kv, &layout, &layout.parts[&PRIMARY]).unwrap().least_pool_bytes();
    let (half_bytes, blob_bytes) = (((11 << 30) - (512 << 20) - least_bytes) / 2, 24 << 20);
    for bytes in [plan.pool_bytes(PRIMARY) - least_bytes, plan.pool_bytes(WorkerId::Peer)] {
        assert!((half_bytes - blob_bytes..=half_bytes).contains(&bytes), "{bytes}");
    }
}

#[test]
fn too_little_memory_says_what_is_needed_and_what_is_there() {
    let refusal = |settings: Settings| memory(&settings, 1 << 20).err().unwrap().to_string();
    let card = on(&[Device::Card(0)]);
    let before_loading = refusal(Settings { vram_reserve_mib: 1024, ..card.clone() });
    assert!(
        before_loading.starts_with("too little VRAM on card 0: 1.0")
            && before_loading.ends_with("1.00 GiB is available")
    );
    let whole = Settings { expert_cache: CacheSize::Percent(100.0), ..card };
    let (available, after_loading) = (Bytes((513 << 20) + least_pool_bytes(&whole)), refusal(whole));
    assert!(after_loading.ends_with(&format!("{available} is available")), "{after_loading}");
    let test = TestSettings { ram_limit: Some(Bytes(1 << 20)), ..TestSettings::default() };
    let ram = refusal(Settings { test, ..on(&[Device::Host]) });
    assert!(ram.starts_with("too little RAM: ") && ram.ends_with("1.00 MiB is available"), "{ram}");
}

#[test]
fn parking_takes_what_the_store_leaves_up_to_its_limit() {
    let card = on(&[Device::Card(0)]);
    let parking = |park_bytes, ram_limit| {
        let test = TestSettings { ram_limit, ..TestSettings::default() };
        let settings = Settings { park_ram: Bytes(park_bytes), test, ..card.clone() };
        Room::new(&settings, &SPEC, &machine(16), &layout(&settings, 16).unwrap()).unwrap().parking
    };
    let limited = parking(8 << 20, None);
    assert!(limited.pages > 0 && (7 << 20..=8 << 20).contains(&limited.bytes), "{limited:?}");
    assert_eq!(parking(0, None).describe(), "no parking");
    let store_bytes = memory(&card, 0).unwrap().experts.size(WorkerId::Cpu).bytes;
    let ram_bytes = layout(&card, 16).unwrap().geometry.bulk_bytes() + store_bytes + (8 << 20);
    assert_eq!(parking(1 << 30, Some(Bytes(ram_bytes))).pages, limited.pages);
}

#[test]
fn short_ram_first_drops_what_the_cards_hold_and_then_leaves_experts_in_the_file() {
    let settings = Settings { expert_cache: CacheSize::Percent(50.0), ..on(&[Device::Card(0)]) };
    let whole_bytes = memory(&settings, CARD_BYTES).unwrap().experts.size(WorkerId::Cpu).bytes;
    let bulk_bytes = layout(&settings, 16).unwrap().geometry.bulk_bytes();
    let with_ram_for = |percent: u64| {
        let test = TestSettings {
            ram_limit: Some(Bytes(bulk_bytes + whole_bytes * percent / 100)),
            ..TestSettings::default()
        };
        let plan = memory(&Settings { test, ..settings.clone() }, CARD_BYTES).unwrap().experts;
        (plan.resident_ram(), plan.in_file().places > 0)
    };
    assert_eq!([100, 75, 25].map(with_ram_for), [(false, false), (true, false), (true, true)]);
}

/// A model of 48 layers of 16 experts, with a context of 256K tokens and sizes as asked for.
fn large(kv_kib_a_token: usize, expert_gib: usize) -> Spec {
    static DEEP: LazyLock<Spec> =
        LazyLock::new(|| spec_of(Synthetic { layers: 48, ..Synthetic::new(Architecture::Qwen3Moe) }));
    let mut spec = Spec { context_tokens: 256 << 10, ..DEEP.clone() };
    let tables = &mut spec.program.tables;
    tables.banks.iter_mut().for_each(|bank| bank.layout.bytes = (expert_gib << 30) / 48 / 16);
    // One such head in F16 takes 24 KiB a token through the 48 layers.
    let element = CacheElement::KeysAndValues { kv_heads: kv_kib_a_token / 24, head_size: 128 };
    tables.caches.iter_mut().for_each(|cache| cache.element = element);
    spec
}

#[test]
fn an_automatic_context_shares_a_card_with_the_experts() {
    let mut hardware = hardware(6, 12 << 30);
    hardware.machine.ram_bytes = 64 << 30;
    let kib_tokens =
        |spec: Spec, settings: Settings| plan(&spec, &settings, &hardware).unwrap().0.context_tokens >> 10;
    let card = || on(&[Device::Card(0)]);
    // A cheap KV cache stops at an agent's context while experts want the room, and else at the model's own.
    assert_eq!([18, 1].map(|expert_gib| kib_tokens(large(24, expert_gib), card())), [128, 256]);
    assert!((150..=170).contains(&kib_tokens(large(24, 6), card())));
    // A dear one leaves the experts a third of the card.
    assert!((72..=80).contains(&kib_tokens(large(96, 18), card())));
    assert_eq!(kib_tokens(large(96, 18), Settings { kv: Kv::Int8, ..card() }), 128);
    let fixed_cache = Settings { expert_cache: CacheSize::Bytes(Bytes(9 << 30)), ..card() };
    assert!((12..=18).contains(&kib_tokens(large(96, 18), fixed_cache)));
    assert_eq!(
        kib_tokens(large(96, 18), Settings { max_context: TokenLimit::Tokens(100 << 10), ..card() }),
        100
    );
}

/// The plan for a card of 12 GiB.
fn small_card(spec: &Spec, settings: &Settings) -> (Layout, MemoryPlan) {
    let mut hardware = hardware(6, 12 << 30);
    hardware.machine.ram_bytes = 64 << 30;
    let (layout, room) = plan(spec, settings, &hardware).unwrap();
    let loaded = Loaded { free_bytes: 11 << 30, ..Loaded::default() };
    let loaded = layout.parts.keys().map(|&worker| (worker, loaded)).collect();
    let plan = room.fill(&layout, &loaded).unwrap();
    (layout, plan)
}

fn with_context(tokens: usize) -> Settings {
    Settings { max_context: TokenLimit::Tokens(tokens), ..on(&[Device::Card(0)]) }
}

#[test]
fn a_long_context_costs_no_experts_until_it_is_used() {
    let spec = large(48, 18);
    let [short, long] =
        [4096, 128 << 10].map(|tokens| small_card(&spec, &with_context(tokens)).1.pools.remove(0));
    assert_eq!(long.experts_in_conversation, short.experts_in_conversation);
    // The whole context takes 6 GiB, and an expert 24 MiB.
    assert!((250..=254).contains(&(long.experts_in_conversation - long.experts_at_full_context)));
}

#[test]
fn dense_attention_stays_on_the_card_while_it_fits() {
    let resident = |tokens| {
        let mut hardware = hardware(6, 12 << 30);
        hardware.machine.ram_bytes = 64 << 30;
        let (layout, _) = plan(&large(96, 18), &with_context(tokens), &hardware).unwrap();
        (layout.resident_pages, layout.kv_pages)
    };
    assert_eq!(resident(64 << 10), (516, 516));
    // A page takes 12 MiB.
    assert!(matches!(resident(256 << 10), (700..1000, 2052)));
}

#[test]
fn chunks_grow_beyond_the_usual_only_where_experts_are_streamed() {
    let largest =
        |expert_gib, settings| small_card(&large(24, expert_gib), &settings).1.chunk_tokens.pop().unwrap();
    assert_eq!([18, 1].map(|expert_gib| largest(expert_gib, with_context(16384))), [8192, 2048]);
    assert_eq!(largest(1, Settings { prefill: TokenLimit::Tokens(16384), ..with_context(16384) }), 16384);
}

#[test]
fn an_automatic_context_on_the_cpu_takes_ram_that_the_experts_leave() {
    let kib_tokens = |ram_gib: u64| {
        let mut hardware = hardware(6, 0);
        hardware.machine.ram_bytes = ram_gib << 30;
        plan(&large(96, 18), &on(&[Device::Host]), &hardware).unwrap().0.context_tokens >> 10
    };
    assert_eq!([128, 64, 16, 4].map(kib_tokens), [256, 233, 10, 8]);
}

#[test]
fn an_estimate_fills_a_stated_card_and_fails_as_serving_would() {
    let file = tempfile::NamedTempFile::new().unwrap();
    Synthetic::new(Architecture::Qwen3Moe).write(file.path()).unwrap();
    let (model, settings) = (Model::open(file.path()).unwrap(), Settings::default());
    let with_card = |bytes| estimate(&settings, &model, &hardware(6, bytes));
    let roomy = with_card(CARD_BYTES).unwrap();
    let WorkerEstimate { card, trunk_bytes, kv_bytes, total_bytes, experts, expert_bytes, .. } =
        roomy.workers[0];
    assert_eq!((card, experts, roomy.experts, roomy.file_experts), (Some(0), 64, 64, 0));
    assert_eq!(
        roomy.summary.last().unwrap(),
        &format!("context: {} tokens, the model's own", SPEC.context_tokens)
    );

    let kept_bytes = terrace_device::GRAPH_BYTES + (512 << 20);
    let tight = with_card(kept_bytes + total_bytes - expert_bytes / 2).unwrap().workers.remove(0);
    assert!(tight.experts == 64 && (30..64).contains(&tight.experts_at_full_context), "{tight:?}");
    let refusal = with_card(kept_bytes + trunk_bytes + kv_bytes).unwrap_err();
    assert!(refusal.to_string().starts_with("too little VRAM on card 0"));
    let no_card = Hardware { cards: BTreeMap::new(), machine: machine(6) };
    assert_eq!(estimate(&settings, &model, &no_card).unwrap().workers[0].card, None);
    assert_eq!(
        estimate(&on(&[Device::Card(2)]), &model, &no_card).unwrap_err().to_string(),
        "there is no card 2"
    );
}
