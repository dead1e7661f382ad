use super::*;
use crate::identity::describe;

/// These are what stored pages are keyed by. If one has to change, every page of such models misses.
#[test]
fn the_written_form_is_fixed() {
    let small = json!({"num_hidden_layers": 2, "head_dim": 4, "qk_rope_head_dim": 4, "rope_theta": 1e12, "first_k_dense_replace": 1});
    let form = |model_type: &str, changes| {
        describe(open(with(with(json!({"model_type": model_type}), small.clone()), changes)).config())
    };
    let rope =
        |interleaved| format!(r#""rope":{{"frequencies":[1.0,0.000001],"amplitude":1.0,"interleaved":{interleaved}}}"#);

    let llama = r#"{"layers":2,"hidden":4096,"vocab":32000,"norm_eps":1e-7,"tied_head":false,"heads":32,"attention":{"Gqa":{"kv_heads":32,"head_size":4}},"softmax_scale":0.5,"#;
    let expected = format!(r#"{llama}{},"dense_width":11008,"moe":null}}"#, rope(false));
    assert_eq!(form("llama", json!({"rms_norm_eps": 1e-7})), expected);

    let v32 = r#"{"layers":2,"hidden":7168,"vocab":129280,"norm_eps":0.000001,"tied_head":false,"heads":128,"attention":{"Mla":{"query_rank":1536,"latent":512,"nope":128,"rope":4,"value":128,"indexer":{"heads":64,"head_size":128,"top_k":2048,"rope_interleaved":false,"power_of_two_scales":false}}},"softmax_scale":0.08703883,"#;
    let moe = r#""moe":{"layers":[1],"experts":256,"active":8,"width":2048,"shared":1,"gate":"BiasedSigmoid","groups":8,"groups_kept":4,"normalise":true,"scale":2.5}"#;
    assert_eq!(form("deepseek_v32", json!({})), format!(r#"{v32}{},"dense_width":18432,{moe}}}"#, rope(true)));

    let glm = form("glm4_moe", json!({"attention_bias": true, "use_qk_norm": true}));
    assert!(glm.contains(r#"{"Gqa":{"kv_heads":8,"head_size":4,"qkv_bias":true,"head_norms":true}}"#), "{glm}");
    let granite =
        form("granitemoe", json!({"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 8}));
    assert!(granite.ends_with(r#"},"embedding_scale":12.0,"residual_scale":0.22,"logit_scale":0.125}"#), "{granite}");
    let shared = form("glm_moe_dsa", json!({"index_topk_pattern": "FS"}));
    assert!(
        shared.contains(r#","attention_1":{"heads":64,"#) && shared.contains(r#"},"reuses_selection":true}"#),
        "{shared}"
    );
}
