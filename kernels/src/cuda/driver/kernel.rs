//! Compiled kernels, and the values that they take.

use std::{ffi::CString, ptr, sync::Arc};

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use super::{Address, Context, status::check};
use crate::{Error, Result};

/// Kernels move 8 values at a time, so rows start on multiples of that.
pub(in crate::cuda) const VECTOR: usize = 8;

pub(in crate::cuda) fn padded(width: usize) -> usize {
    width.next_multiple_of(VECTOR)
}

/// Rows of bf16, as kernels take them.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::cuda) struct Rows {
    pub(in crate::cuda) address: Address,
    /// Values from one row to the next.
    pub(in crate::cuda) stride: usize,
}

impl Rows {
    pub(in crate::cuda) fn new(address: Address, width: usize) -> Self {
        Self { address, stride: padded(width) }
    }

    /// The part that starts at `row` and `column`.
    pub(in crate::cuda) fn at(self, row: usize, column: usize) -> Self {
        Self { address: self.address + 2 * (row * self.stride + column) as u64, ..self }
    }
}

/// A value whose bytes are a kernel parameter. A `usize` serves for an `int` too, which reads its low half.
pub(in crate::cuda) trait Argument {}

impl Argument for u64 {}
impl Argument for usize {}
impl Argument for f32 {}
impl Argument for Rows {}
impl Argument for TensorMap {}

/// Whether a launch runs beside its neighbours, as `common.cuh` describes.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(in crate::cuda) enum Company {
    Alone,
    Leads,
    Follows,
}

impl Argument for Company {}

struct Module {
    context: Arc<Context>,
    raw: sys::CUmodule,
}

// SAFETY: a module never changes once loaded, and any thread may use it.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every kernel of the module held `self`.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.raw) });
    }
}

/// Every kernel that was compiled for a device.
pub(in crate::cuda) struct Kernels(Vec<(Vec<u8>, Arc<Module>)>);

/// One kernel. Its source fixes its block: the threads by `KERNEL`, and dynamic shared memory by `SHARED_BYTES`.
#[derive(Clone)]
pub(in crate::cuda) struct Kernel {
    _module: Arc<Module>,
    pub(super) name: &'static str,
    pub(super) raw: sys::CUfunction,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
}

// SAFETY: as for its module.
unsafe impl Send for Kernel {}
// SAFETY: as for its module.
unsafe impl Sync for Kernel {}

impl Kernels {
    pub(in crate::cuda) fn load(context: &Arc<Context>, cubins: Vec<Vec<u8>>) -> Result<Self> {
        let load = |cubin: Vec<u8>| {
            let mut raw = ptr::null_mut();
            // SAFETY: the image is whole: it comes from the compiler, or from the cache with its digest checked.
            let result = unsafe { sys::cuModuleLoadData(&mut raw, cubin.as_ptr().cast()) };
            check(result, "loading kernels (is NVRTC newer than the driver?)")?;
            Ok((cubin, Arc::new(Module { context: context.clone(), raw })))
        };
        cubins.into_iter().map(load).collect::<Result<_>>().map(Self)
    }

    pub(in crate::cuda) fn get(&self, name: &'static str) -> Result<Kernel> {
        // The cubins' string tables are searched, because debuggers report every failed lookup as an error.
        let has = |cubin: &[u8], symbol: &str| cubin.split(|&byte| byte == 0).any(|text| text == symbol.as_bytes());
        let (section, size) = (format!(".text.{name}"), format!("{name}_shared_bytes"));
        let found = self.0.iter().find(|(cubin, _)| has(cubin, &section));
        let (cubin, module) = found.ok_or_else(|| Error::Driver(format!("no kernel is named {name}")))?;
        let c = |text: &str| CString::new(text).unwrap_or_default();
        let (mut raw, mut threads, mut shared_bytes, mut global) = (ptr::null_mut(), 0, 0i32, 0);
        // SAFETY: the module is loaded, the names outlive their calls, and `SHARED_BYTES` defines one `int`.
        unsafe {
            check(sys::cuModuleGetFunction(&mut raw, module.raw, c(name).as_ptr()), name)?;
            check(
                sys::cuFuncGetAttribute(&mut threads, Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, raw),
                name,
            )?;
            if has(cubin, &size) {
                check(sys::cuModuleGetGlobal_v2(&mut global, &mut 0, module.raw, c(&size).as_ptr()), name)?;
                check(sys::cuMemcpyDtoH_v2((&raw mut shared_bytes).cast(), global, 4), name)?;
                let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                check(sys::cuFuncSetAttribute(raw, limit, shared_bytes), &format!("reserving {name}'s shared memory"))?;
            }
        }
        Ok(Kernel { _module: module.clone(), name, raw, threads: threads as u32, shared_bytes: shared_bytes as u32 })
    }
}

impl Kernel {
    /// The same in smaller blocks, for a kernel that allows them.
    pub(in crate::cuda) fn with_block(&self, threads: usize, shared_bytes: usize) -> Self {
        Self { threads: threads as u32, shared_bytes: shared_bytes as u32, ..self.clone() }
    }

    /// How many of its blocks the whole card runs at once.
    pub(in crate::cuda) fn resident_blocks(&self, context: &Context) -> Result<usize> {
        let (mut blocks, threads, shared) = (0, self.threads as i32, self.shared_bytes as usize);
        // SAFETY: `self` keeps the function loaded.
        let result =
            unsafe { sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, self.raw, threads, shared) };
        check(result, self.name)?;
        Ok(blocks.max(1) as usize * context.processors)
    }
}

/// The columns of a panel in shared memory.
pub(in crate::cuda) const PANEL: usize = 64;

/// Describes a bf16 matrix to Hopper's copy engine, which then loads it into panels, swizzled as `wgmma` reads them.
/// What lies outside the matrix reads as zero.
#[repr(transparent)]
pub(in crate::cuda) struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// For copies of `box_rows` rows into one panel.
    pub(in crate::cuda) fn boxes(matrix: Rows, [rows, columns]: [usize; 2], box_rows: usize) -> Result<Self> {
        Self::new(matrix.address, [(columns, 1, PANEL), (rows, matrix.stride, box_rows)])
    }

    /// For copies of eight whole rows, into as many panels as they fill.
    pub(in crate::cuda) fn whole_rows(matrix: Rows, [rows, columns]: [usize; 2]) -> Result<Self> {
        let panels = columns / PANEL;
        Self::new(matrix.address, [(PANEL, 1, PANEL), (rows, matrix.stride, 8), (panels, PANEL, panels)])
    }

    /// Each axis has a length, a stride in values, and the length of one copy.
    fn new<const RANK: usize>(address: Address, axes: [(usize, usize, usize); RANK]) -> Result<Self> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has the length that the rank calls for. The matrix itself is not touched.
        let result = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                RANK as u32,
                address as *mut _,
                axes.map(|(length, ..)| length as u64).as_ptr(),
                axes.map(|(_, stride, _)| 2 * stride as u64)[1..].as_ptr(),
                axes.map(|(.., copied)| copied as u32).as_ptr(),
                [1; RANK].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                // Fetching the neighbouring bytes too costs 3% of the memory's rate.
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check(result, "describing a matrix").map(|()| Self(map))
    }
}
