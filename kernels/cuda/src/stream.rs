//! Streams, events and graphs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use cudarc::driver::sys::{self, CUresult};

use crate::driver::{call, check};
use crate::{Card, Kernels, Launch, Ptr};

pub struct Stream {
    card: Card,
    raw: sys::CUstream,
    /// The next kernel may start beside the last, which is a kernel too.
    may_overlap: bool,
}

pub struct Event(sys::CUevent);

pub struct Graph(sys::CUgraphExec);

// SAFETY: driver handles may be used from any thread, and these are never destroyed.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Send for Graph {}

impl Event {
    pub fn new(card: Card) -> Result<Self> {
        card.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        Ok(Self(raw))
    }
}

impl Stream {
    pub fn new(card: Card) -> Result<Self> {
        card.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { card, raw, may_overlap: false })
    }

    /// The handle, for a step that the next kernel must not overlap.
    fn step(&mut self) -> Result<sys::CUstream> {
        self.may_overlap = false;
        self.card.bind().map(|()| self.raw)
    }

    /// Makes the next kernel wait for the last before it starts, so that it may read its results at once.
    pub fn separate(&mut self) {
        self.may_overlap = false;
    }

    /// # Safety
    /// The arguments are of the kernel's type, and every address in them is valid for what the kernel does with it,
    /// until it has run.
    pub unsafe fn launch(&mut self, kernels: &Kernels, mut launch: Launch) -> Result<()> {
        let (kernel, overlaps) = (kernels.find(&launch)?, self.may_overlap && self.card.overlaps_kernels);
        // SAFETY: all zeros is a valid attribute.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.step()?,
            attrs: &mut overlap,
            numAttrs: overlaps.into(),
        };
        let mut arguments = [(&raw mut *launch.args).cast::<c_void>()];
        self.may_overlap = true;
        // SAFETY: the caller vouches for the arguments.
        let result = unsafe { sys::cuLaunchKernelEx(&config, kernel.0, arguments.as_mut_ptr(), null_mut()) };
        check(result, launch.kernel)
    }

    /// A source in unregistered host memory has been read when this returns.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else uses them until the copy has run.
    pub unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, self.step()?)) }
    }

    /// # Safety
    /// As for `copy`, and the range is the card's.
    pub unsafe fn zero(&mut self, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { call!(cuMemsetD8Async(to, 0, bytes, self.step()?)) }
    }

    /// Holds the stream, without using the card, until a registered 32-bit word is not zero.
    pub fn wait_until_set(&mut self, word: u64) -> Result<()> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: it only reads, and the driver checks the address.
        unsafe { call!(cuStreamWaitValue32_v2(self.step()?, word, 1, at_least)) }
    }

    /// The word must be registered.
    pub fn store(&mut self, word: &'static AtomicU32, value: u32) -> Result<()> {
        // SAFETY: it is an atomic that lives for ever.
        unsafe { self.store_at(Ptr::at(word.as_ptr() as u64), value) }
    }

    /// # Safety
    /// The word is the card's or registered, and may be stored to whenever the stream comes to it.
    pub unsafe fn store_at(&mut self, word: Ptr<u32>, value: u32) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { call!(cuStreamWriteValue32_v2(self.step()?, word.0, value, 0)) }
    }

    pub fn store_from_host(&mut self, word: &'static AtomicU32, value: u32) -> Result<()> {
        unsafe extern "C" fn store(boxed: *mut c_void) {
            // SAFETY: the driver calls this once, with the box made below.
            let (word, value) = *unsafe { Box::from_raw(boxed.cast::<(&AtomicU32, u32)>()) };
            // Pairs with the router's acquiring load.
            word.store(value, Ordering::Release);
        }
        // SAFETY: the function makes no driver call, and owns its argument.
        unsafe {
            call!(cuLaunchHostFunc(self.step()?, Some(store), Box::into_raw(Box::new((word, value))).cast()))
        }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuEventRecord(event.0, self.step()?)) }
    }

    /// Waits for the event's latest `record`, if there was one.
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuStreamWaitEvent(self.step()?, event.0, 0)) }
    }

    /// An error here is a kernel's, and lasts as long as the process.
    pub fn is_idle(&mut self) -> Result<bool> {
        // SAFETY: the handle is valid.
        match unsafe { sys::cuStreamQuery(self.step()?) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check(result, "a kernel or copy").map(|()| true),
        }
    }

    pub fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the handle is valid.
        check(unsafe { sys::cuStreamSynchronize(self.step()?) }, "a kernel or copy")
    }

    /// What follows is recorded instead of run, until `end_capture`.
    pub fn begin_capture(&mut self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is valid.
        unsafe { call!(cuStreamBeginCapture_v2(self.step()?, mode)) }
    }

    /// The graph is uploaded at once, so that its first launch allocates nothing.
    pub fn end_capture(&mut self) -> Result<Graph> {
        let (mut recording, mut graph) = (null_mut(), null_mut());
        // SAFETY: the pointers are to locals, and the recording is not used after it is destroyed.
        unsafe {
            call!(cuStreamEndCapture(self.step()?, &mut recording))?;
            call!(cuGraphInstantiateWithFlags(&mut graph, recording, 0))?;
            call!(cuGraphDestroy(recording))?;
            call!(cuGraphUpload(graph, self.raw))?;
        }
        Ok(Graph(graph))
    }

    /// # Safety
    /// What was promised for the recorded steps still holds.
    pub unsafe fn replay(&mut self, graph: &Graph) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { call!(cuGraphLaunch(graph.0, self.step()?)) }
    }
}
