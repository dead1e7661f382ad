//! cuBLASLt, with one plan kept for each shape of product.

#![allow(unsafe_code)]

use std::{collections::HashMap, mem, ptr, sync::Arc};

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    cudaDataType_t as DataType,
};

use super::{
    driver::{Buffer, Context, Stream},
    product::{Product, Shape},
};
use crate::{Error, Result};

/// What NVIDIA recommends for Hopper.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;
/// Too little for any partial sums.
const UNSPLIT_WORKSPACE_BYTES: usize = 1 << 10;
/// Every count of rows is a new shape, so the plans are dropped when there are this many.
const MAX_PLANS: usize = 1 << 14;
/// For batch invariance any number of rows takes the algorithm that suits this many, among those that split no sum.
const INVARIANT_ROWS: usize = 256;

fn check(status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| Error::Driver(format!("cuBLASLt failed: {status:?}")))
}

pub(super) struct Blas {
    context: Arc<Context>,
    handle: sys::cublasLtHandle_t,
    workspace: Buffer,
    plans: HashMap<Shape, MatmulPlan>,
    pub(super) batch_invariant: bool,
}

// SAFETY: handles and descriptors belong to no thread.
unsafe impl Send for Blas {}

impl Blas {
    pub(super) fn new(context: &Arc<Context>, batch_invariant: bool) -> Result<Self> {
        let workspace = Buffer::new(context, "the matrix library", WORKSPACE_BYTES)?;
        let mut handle = ptr::null_mut();
        // SAFETY: opening the context probed the library.
        check(unsafe { sys::cublasLtCreate(&mut handle) })?;
        Ok(Self { context: context.clone(), handle, workspace, plans: HashMap::new(), batch_invariant })
    }

    pub(super) fn multiply(&mut self, stream: &Stream, product: &Product) -> Result<()> {
        if !self.plans.contains_key(&product.shape) {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            let mut plan = MatmulPlan::new(self.handle, &product.shape, true)?;
            if self.batch_invariant {
                let shape = Shape { rows: INVARIANT_ROWS, ..product.shape };
                plan.algorithm = MatmulPlan::new(self.handle, &shape, false)?.algorithm;
            }
            self.plans.insert(product.shape, plan);
        }
        let MatmulPlan { operation, layouts: [weights, x, out], algorithm } = &self.plans[&product.shape];
        // SAFETY: the plan was made for this shape, and the caller owns the three matrices.
        check(unsafe {
            sys::cublasLtMatmul(
                self.handle,
                *operation,
                ptr::from_ref(&1f32).cast(),
                product.weights as *const _,
                *weights,
                product.x as *const _,
                *x,
                ptr::from_ref(&0f32).cast(),
                product.out as *const _,
                *out,
                product.out as *mut _,
                *out,
                algorithm,
                self.workspace.address as *mut _,
                WORKSPACE_BYTES,
                stream.raw.cast(),
            )
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: we own the handle.
            unsafe { sys::cublasLtDestroy(self.handle) };
        }
    }
}

/// The library is column-major, so it is asked for the transposed product, `outᵀ = W xᵀ`.
struct MatmulPlan {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// Sets an attribute of a descriptor from a value of the attribute's own type.
macro_rules! set {
    ($setter:ident, $descriptor:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        check(sys::$setter($descriptor, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

impl MatmulPlan {
    fn new(handle: sys::cublasLtHandle_t, shape: &Shape, may_split: bool) -> Result<Self> {
        let bf16 = DataType::CUDA_R_16BF;
        let (width, height) =
            if shape.transposed { (shape.outputs, shape.inputs) } else { (shape.inputs, shape.outputs) };
        let matrices = [
            (bf16, width, height, shape.weights),
            (bf16, shape.inputs, shape.rows, shape.x),
            (if shape.float_out { DataType::CUDA_R_32F } else { bf16 }, shape.outputs, shape.rows, shape.out),
        ];
        // SAFETY: zeros are a valid plan with no descriptors. Each is made before its use, and freed by `drop`.
        unsafe {
            let mut plan: Self = mem::zeroed();
            let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            check(sys::cublasLtMatmulDescCreate(&mut plan.operation, compute, DataType::CUDA_R_32F))?;
            let transpose = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
            set!(cublasLtMatmulDescSetAttribute, plan.operation, transpose, i32::from(!shape.transposed))?;
            for (layout, (dtype, width, rows, strides)) in plan.layouts.iter_mut().zip(matrices) {
                check(sys::cublasLtMatrixLayoutCreate(layout, dtype, width as u64, rows as u64, strides.row as i64))?;
                let count = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
                let offset = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                set!(cublasLtMatrixLayoutSetAttribute, *layout, count, shape.heads as i32)?;
                set!(cublasLtMatrixLayoutSetAttribute, *layout, offset, strides.head as i64)?;
            }
            let mut preference = ptr::null_mut();
            check(sys::cublasLtMatmulPreferenceCreate(&mut preference))?;
            let chosen = plan.choose(handle, preference, may_split);
            sys::cublasLtMatmulPreferenceDestroy(preference);
            chosen.map(|()| plan)
        }
    }

    fn choose(
        &mut self,
        handle: sys::cublasLtHandle_t,
        preference: sys::cublasLtMatmulPreference_t,
        may_split: bool,
    ) -> Result<()> {
        let partial_sums_in_float32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let wishes = [
            (
                Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                if may_split { partial_sums_in_float32 } else { 0 },
            ),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16),
        ];
        let ([weights, x, out], mut found) = (self.layouts, 0);
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        unsafe {
            for (attribute, value) in wishes {
                set!(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value)?;
            }
            let workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            let bytes = if may_split { WORKSPACE_BYTES } else { UNSPLIT_WORKSPACE_BYTES };
            set!(cublasLtMatmulPreferenceSetAttribute, preference, workspace, bytes as u64)?;
            let mut best: sys::cublasLtMatmulHeuristicResult_t = mem::zeroed();
            let search = sys::cublasLtMatmulAlgoGetHeuristic;
            check(search(handle, self.operation, weights, x, out, out, preference, 1, &mut best, &mut found))?;
            self.algorithm = best.algo;
        }
        if found == 0 { check(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED) } else { Ok(()) }
    }
}

impl Drop for MatmulPlan {
    fn drop(&mut self) {
        // SAFETY: we own the descriptors, and queued products do not refer to them.
        unsafe {
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                sys::cublasLtMatrixLayoutDestroy(layout);
            }
            if !self.operation.is_null() {
                sys::cublasLtMatmulDescDestroy(self.operation);
            }
        }
    }
}
