use super::reference::{ranking, silu, softmax};
use super::*;
use crate::{Gate, Mlp, MoeSpec, MoeWeights};

const HIDDEN: usize = 37;

struct Layer {
    moe: MoeSpec,
    weights: MoeWeights,
    router: Rows<f64>,
    bias: Vec<f64>,
    /// Gate, up and down for each routed expert, and then for the shared one.
    mlps: Vec<[Rows<f64>; 3]>,
}

impl Layer {
    fn new(gate: Gate, groups_kept: usize, width: usize, shared: usize) -> Self {
        let sigmoid = gate == Gate::BiasedSigmoid;
        let moe = MoeSpec {
            hidden: HIDDEN,
            experts: 15,
            active: 4,
            width,
            shared,
            gate,
            groups: 5,
            groups_kept,
            normalise: sigmoid,
            scale: 2.5,
            ..MoeSpec::default()
        };
        let mlp = |(index, width): (usize, usize)| {
            let shapes = [(0, width, HIDDEN), (1, width, HIDDEN), (2, HIDDEN, width)];
            let [gate, up, down] =
                shapes.map(|(part, rows, columns)| weight(10 + 3 * index as u64 + part, Dtype::Bf16, rows, columns));
            (Mlp { gate: gate.0, up: up.0, down: down.0 }, [gate.1, up.1, down.1])
        };
        let widths = [width; 15].into_iter().chain((shared > 0).then_some(shared * width));
        let (mut routed, mlps): (Vec<_>, Vec<_>) = widths.enumerate().map(mlp).unzip();
        // Every biased score is negative, so experts outside the kept groups would win if they counted as zero.
        let bias: Vec<f32> = random(2, 0.1, 15).iter().map(|bias| if sigmoid { bias - 2.0 } else { 0.0 }).collect();
        let bytes = bias.iter().flat_map(|bias| bias.to_le_bytes()).collect();
        let stored = Weight { rows: 1, columns: 15, values: Values::Stored { dtype: Dtype::F32, bytes } };
        let ((router, exact), shared) = (weight(1, Dtype::F32, 15, HIDDEN), routed.drain(15..).next());
        let weights = MoeWeights {
            spec: moe,
            router,
            bias: sigmoid.then_some(stored),
            routed,
            first_routed: 0,
            shared,
            extras: crate::MoeExtras::default(),
        };
        Self { moe, weights, router: exact, bias: wide(&bias), mlps }
    }

    fn run(&self, isa: Isa, threads: usize, x: &[Vec<f32>], rows_a_step: usize) -> Rows {
        let mut cpu = cpu(isa, threads, &DeviceSpec { experts: vec![self.moe], ..small_spec() });
        let experts = cpu.load_experts(&self.weights).unwrap();
        x.chunks(rows_a_step)
            .flat_map(|x| run(&mut cpu, x, |cpu, batch, x| cpu.mix_experts(batch, &experts, x)))
            .collect()
    }

    fn expected(&self, x: &[f64]) -> Vec<f64> {
        let (moe, logits) = (&self.moe, times(&self.router, x));
        let (scores, counted) = match moe.gate {
            Gate::Softmax => (softmax(&logits), 1),
            Gate::BiasedSigmoid => (logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(), 2),
            other => panic!("{other:?} is compared with transformers in the engine's tests"),
        };
        let biased: Vec<f64> = scores.iter().zip(&self.bias).map(|(score, bias)| score + bias).collect();
        let merit = |group: &[f64]| ranking(group)[..counted].iter().map(|&expert| group[expert]).sum();
        let kept = &ranking(&biased.chunks(3).map(merit).collect::<Vec<f64>>())[..moe.groups_kept];
        let chosen: Vec<usize> =
            ranking(&biased).into_iter().filter(|expert| kept.contains(&(expert / 3))).take(moe.active).collect();
        let total = if moe.normalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
        let weighted = chosen.iter().map(|&expert| (&self.mlps[expert], scores[expert] / total * f64::from(moe.scale)));
        let mut sum = vec![0.0; HIDDEN];
        for ([gate, up, down], weight) in weighted.chain(self.mlps.get(15).map(|shared| (shared, 1.0))) {
            let inner: Vec<f64> =
                times(gate, x).into_iter().zip(times(up, x)).map(|(gate, up)| silu(gate) * up).collect();
            sum.iter_mut().zip(times(down, &inner)).for_each(|(sum, value)| *sum += weight * value);
        }
        sum
    }
}

#[test]
fn every_gate_is_right_with_and_without_groups_and_shared_experts() {
    let x = random_rows(3, 40, HIDDEN);
    for (isa, gate) in isas().into_iter().flat_map(|isa| [(isa, Gate::Softmax), (isa, Gate::BiasedSigmoid)]) {
        for layer in [Layer::new(gate, 5, 16, 2), Layer::new(gate, 2, 13, 0)] {
            for (found, x) in layer.run(isa, 2, &x, 40).iter().zip(&x) {
                assert_close(found, &layer.expected(&wide(x)), 1e-5);
            }
        }
    }
}

#[test]
fn a_layer_without_all_of_its_ranks_experts_is_refused() {
    let mut layer = Layer::new(Gate::BiasedSigmoid, 2, 16, 0);
    layer.weights.routed.truncate(4);
    let spec = DeviceSpec { experts: vec![layer.moe], ..small_spec() };
    let refusal = cpu(Isa::best(), 1, &spec).load_experts(&layer.weights).err().unwrap();
    assert!(refusal.to_string().contains("its share of 15 experts"), "{refusal}");
}

#[test]
fn a_row_is_mixed_the_same_in_any_batch_even_beside_nan() {
    let (layer, mut x) = (Layer::new(Gate::BiasedSigmoid, 2, 83, 1), random_rows(3, 200, HIDDEN));
    x[0].fill(f32::NAN);
    for isa in isas() {
        assert!(layer.run(isa, 3, &x, 200)[1..] == layer.run(isa, 1, &x, 1)[1..]);
    }
}

#[test]
fn a_nan_in_the_router_shows_in_the_result_although_its_expert_is_never_chosen() {
    let mut layer = Layer::new(Gate::BiasedSigmoid, 2, 16, 0);
    let bytes = [f32::NAN].into_iter().chain([0.0; 14]).flat_map(f32::to_le_bytes).collect();
    layer.weights.bias = Some(Weight { rows: 1, columns: 15, values: Values::Stored { dtype: Dtype::F32, bytes } });
    assert!(layer.run(Isa::best(), 1, &random_rows(3, 1, HIDDEN), 1)[0].iter().all(|value| value.is_nan()));
}
