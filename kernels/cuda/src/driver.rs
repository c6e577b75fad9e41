//! A card, and its memory. Nothing is freed: a worker holds what it takes until it exits.

use std::ffi::CStr;
use std::ptr::null_mut;

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

const OLDEST_DRIVER: (u32, u32) = (12, 0);
/// The first that can capture a programmatic dependent launch in a graph.
const OVERLAPPING_DRIVER: (u32, u32) = (12, 3);
const OLDEST_CAPABILITY: u32 = 75;

/// Calls the driver, and names the call in the error. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(cudarc::driver::sys::$function($($argument),*), stringify!($function))
    };
}
pub(crate) use call;

pub(crate) fn check(result: CUresult, function: &str) -> Result<()> {
    ensure!(result == CUresult::CUDA_SUCCESS, "{function} failed with {result:?}");
    Ok(())
}

/// The newest CUDA version that the driver supports.
pub fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: the library is probed first, since cudarc panics without it.
    unsafe {
        ensure!(
            sys::is_culib_present(),
            "no NVIDIA driver: libcuda.so.1 was not found (`terrace doctor` says how to install it)"
        );
        call!(cuDriverGetVersion(&mut version))?;
    }
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

#[derive(Clone, Copy)]
pub struct Card {
    device: sys::CUdevice,
    context: sys::CUcontext,
    /// Such as 86 for 8.6.
    pub capability: u32,
    pub multiprocessors: usize,
    /// Whether a kernel may start while the one before still runs: programmatic dependent launch.
    pub(crate) overlaps_kernels: bool,
}

// SAFETY: the driver is thread-safe, and the context is never released.
unsafe impl Send for Card {}
// SAFETY: as above.
unsafe impl Sync for Card {}

impl Card {
    pub fn open(ordinal: u32) -> Result<Self> {
        let (major, minor) = driver_version()?;
        let (oldest_major, oldest_minor) = OLDEST_DRIVER;
        ensure!(
            (major, minor) >= OLDEST_DRIVER,
            "the NVIDIA driver supports CUDA {major}.{minor}, but {oldest_major}.{oldest_minor} is needed: upgrade it"
        );
        let (mut count, mut card) = (
            0,
            Self {
                device: 0,
                context: null_mut(),
                capability: 0,
                multiprocessors: 0,
                overlaps_kernels: false,
            },
        );
        // SAFETY: the driver is there, and every pointer is to a local.
        unsafe {
            match sys::cuInit(0) {
                CUresult::CUDA_ERROR_NO_DEVICE => bail!("the NVIDIA driver finds no card"),
                result => check(result, "cuInit")?,
            }
            call!(cuDeviceGetCount(&mut count))?;
            ensure!(
                i64::from(ordinal) < count.into(),
                "there is no card {ordinal}: the driver finds {count}"
            );
            call!(cuDeviceGet(&mut card.device, ordinal as i32))?;
        }
        card.capability = 10 * card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        card.overlaps_kernels = card.capability >= 90 && (major, minor) >= OVERLAPPING_DRIVER;
        card.multiprocessors = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        ensure!(
            card.capability >= OLDEST_CAPABILITY,
            "card {ordinal} is sm_{}, but sm_{OLDEST_CAPABILITY} or newer is needed",
            card.capability
        );
        ensure!(
            card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? != 0,
            "card {ordinal} cannot address host memory by its host addresses"
        );
        // SAFETY: as above.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut card.context, card.device))? };
        Ok(card)
    }

    /// The driver limits kernels' time on such a card, and its desktop stands still while one spins.
    pub fn drives_display(&self) -> Result<bool> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0)
    }

    /// About the most bytes a second that kernels read: its memory's peak rate, if it has the multiprocessors for that.
    pub fn read_rate(&self) -> Result<f64> {
        const MULTIPROCESSOR_RATE: f64 = 70e9;
        let kilohertz = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bus_bytes = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8;
        // There are two transfers in a cycle.
        let peak = 2e3 * f64::from(kilohertz) * f64::from(bus_bytes);
        Ok(peak.min(MULTIPROCESSOR_RATE * self.multiprocessors as f64))
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the device is valid, and the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value as u32)
    }

    /// Makes the context current on this thread.
    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    /// With the PCI address, since CUDA numbers the cards in another order than `nvidia-smi`.
    pub fn name(&self) -> Result<String> {
        let (mut name, mut address) = ([0u8; 256], [0u8; 32]);
        // SAFETY: the driver writes at most the given lengths.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))?;
            call!(cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 31, self.device))?;
        }
        let (name, address) = (CStr::from_bytes_until_nul(&name)?, CStr::from_bytes_until_nul(&address)?);
        Ok(format!("{} at {}", name.to_string_lossy(), address.to_string_lossy()))
    }

    /// Free and total.
    pub fn memory_bytes(&self) -> Result<(usize, usize)> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free, total))
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let free_mib = self.memory_bytes()?.0 >> 20;
                bail!(
                    "too little VRAM: {} MiB more are needed, and {free_mib} MiB are available",
                    bytes.div_ceil(1 << 20)
                )
            }
            result => check(result, "cuMemAlloc").map(|()| address),
        }
    }

    /// Zeroed host memory that kernels can use in place, and that is quick for the CPU to read.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = null_mut();
        // SAFETY: the pointer is to a local, and the new range has `bytes` bytes.
        unsafe {
            call!(cuMemHostAlloc(&mut address, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            address.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(address as u64)
    }

    /// Pins a mapped range of host memory, which must stay mapped.
    pub fn register(&self, start: u64, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the driver checks the range, and changes none of it.
        unsafe { call!(cuMemHostRegister_v2(start as *mut _, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }
    }
}
