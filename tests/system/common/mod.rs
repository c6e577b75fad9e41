//! What the whole-system tests share: processes, a client, models and comparisons.
//!
//! | variable | meaning |
//! | --- | --- |
//! | `TERRACE_TEST_BIN` | the `terrace` to test, for running this executable on another machine |
//! | `TERRACE_TEST_MODEL` | a GGUF file of the default model, in place of the cached download |

mod answer;
mod client;
pub mod models;
mod process;
mod server;

use std::time::{Duration, Instant};

pub use self::answer::{Answer, Token, assert_same_bits};
pub use self::client::{Client, Completion, Stream};
pub use self::process::{Process, Sandbox, binary};
pub use self::server::Server;

/// Bounds every wait. It is no measure of speed, so it is long enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Host,
    Gpu,
}

impl Device {
    /// As `--device` and `--peer-device` name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Gpu => "0",
        }
    }
}

/// Polls until `probe` has something, and panics when patience runs out.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Makes two tests of a function that takes a [`Device`]: `NAME::host`, and the ignored `NAME::gpu`.
#[macro_export]
macro_rules! on_each_device {
    ($($body:ident),+ $(,)?) => {$(
        mod $body {
            #[test]
            fn host() {
                super::$body($crate::common::Device::Host);
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn gpu() {
                super::$body($crate::common::Device::Gpu);
            }
        }
    )+};
}
