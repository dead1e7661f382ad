use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use baton_checkpoint::Spec;
use serde_json::{Map, Value, json};

use super::*;
use crate::compiler::{OVERDUE_MAX, SMALL_BYTES, UNUSED_MAX};

const VOCAB: usize = 288;
pub(crate) const END: Token = 1;

fn reference() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/models/llama"))
}

fn grammars(folder: &Path) -> Grammars {
    let spec = Spec { model: folder.display().to_string(), revision: None, max_model_len: None };
    Grammars::new(&Checkpoint::open(&spec).unwrap(), 288)
}

/// A token for each letter of printable ASCII, in the reference vocabulary.
pub(crate) fn spell(text: &str) -> Vec<Token> {
    let tokenizer: Value = serde_json::from_slice(&std::fs::read(reference().join("tokenizer.json")).unwrap()).unwrap();
    text.chars().map(|letter| tokenizer["model"]["vocab"][letter.to_string()].as_u64().unwrap() as Token).collect()
}

fn allowed(matcher: &mut Matcher) -> Vec<Token> {
    let words = matcher.allowed().unwrap();
    assert_eq!(words.len(), VOCAB.div_ceil(32));
    (0..words.len() as Token * 32).filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

pub(crate) fn start_schema(schema: &Value) -> Result<Matcher, Error> {
    grammars(reference()).start(&Grammar::JsonSchema(schema.to_string().into()), &[END], &[])
}

#[test]
fn stop_tokens_are_allowed_exactly_where_the_grammar_may_end() {
    let [x, y] = spell("xy")[..] else { unreachable!() };
    let mut matcher = grammars(reference()).start(&Grammar::Regex("[xy]x?".into()), &[END, y], &[]).unwrap();
    assert_eq!(allowed(&mut matcher), [x]);
    assert!(matcher.accept(END).is_err());
    matcher.accept(x).unwrap();
    assert_eq!((allowed(&mut matcher), matcher.is_finished()), (vec![END, x, y], false));
    matcher.accept(x).unwrap();
    assert_eq!((allowed(&mut matcher), matcher.is_finished()), (vec![END, y], true));
    matcher.accept(END).unwrap();
    assert!(matcher.accept(x).is_err());
}

#[test]
fn a_replayed_matcher_is_where_the_first_one_was() {
    let grammars = grammars(reference());
    let schema = json!({"type": "object", "properties": {"a": {"type": "array"}}, "required": ["a"]});
    let grammar = Grammar::JsonSchema(schema.to_string().into());
    let output = spell(r#"{"a":[1.5,"b",{}]}"#);
    let mut matcher = grammars.start(&grammar, &[END], &[]).unwrap();
    for (done, &token) in output.iter().enumerate() {
        assert_eq!(allowed(&mut matcher), allowed(&mut grammars.start(&grammar, &[END], &output[..done]).unwrap()));
        assert!(!matcher.is_finished());
        matcher.accept(token).unwrap();
    }
    assert!(matcher.is_finished());
    assert!(matches!(grammars.start(&grammar, &[END], &spell("[")), Err(Error::Stuck(_))));
}

#[test]
fn an_added_token_is_allowed_by_its_id_and_never_as_text() {
    let grammar = Grammar::Lark("start: /(?s:.*)/ <[4]> \"x\"".into());
    let mut matcher = grammars(reference()).start(&grammar, &[END], &spell("ab")).unwrap();
    assert_eq!(allowed(&mut matcher).into_iter().filter(|&token| token < 6).collect::<Vec<_>>(), [4]);
    matcher.accept(4).unwrap();
    assert_eq!(allowed(&mut matcher), spell("x"));
}

#[test]
fn a_tiktoken_vocabulary_may_be_smaller_than_the_models() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(reference().join("config.json"), folder.path().join("config.json")).unwrap();
    let grammar = Grammar::Lark("start: /ab*/ <[280]>".into());
    assert!(matches!(grammars(folder.path()).start(&grammar, &[], &[]), Err(Error::Vocabulary(_))));

    std::fs::write(folder.path().join("tiktoken.model"), "YQ== 0\r\nYg== 1\r\nYWI= 2\r\n").unwrap();
    let mut matcher = grammars(folder.path()).start(&grammar, &[], &[]).unwrap();
    assert_eq!(allowed(&mut matcher), [0, 2]);
    matcher.accept(2).unwrap();
    assert_eq!(allowed(&mut matcher), [1, 280]);
    matcher.accept(280).unwrap();
    assert!(matcher.is_finished() && matcher.allowed().is_err());
}

/// Definitions that each refer to the one before.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}"), "type": "object"});
    let mut definitions = Map::from_iter([("0".to_owned(), json!({"type": "object"}))]);
    definitions.extend((1..=length).map(|index| (index.to_string(), link(reference(index - 1)))));
    json!({"$ref": format!("#/$defs/{length}"), "$defs": definitions})
}

fn object_of(members: usize) -> Value {
    json!({"type": "object", "properties": Map::from_iter((0..members).map(|i| (format!("p{i}"), json!({"type": "string"}))))})
}

#[test]
fn a_schema_that_would_exhaust_memory_or_the_stack_is_refused() {
    let doubling = chain(40, |before| json!({"properties": {"a": before, "b": before}}));
    let cases = [
        (doubling.clone(), "multiply out"),
        (json!({"allOf": [object_of(1000), {"anyOf": vec![json!({"type": "object"}); 5000]}]}), "multiply out"),
        (json!({"allOf": [object_of(1000), {"additionalProperties": object_of(1000)}]}), "multiply out"),
        (chain(3000, |before| before), "levels deep"),
        (json!({"prefixItems": vec![object_of(1000); 3]}), "multiply out"),
        (json!({"patternProperties": object_of(17)["properties"]}), "17 members"),
        (json!({"pattern": r"\w".repeat(5000)}), "8 KiB"),
        (object_of(5000), "5000 members"),
        (json!({"const": "x".repeat(300_000)}), "256 KiB"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"type": "strin"}), "strin"),
    ];
    for (schema, cause) in cases {
        let error = start_schema(&schema).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let embedded = grammars(reference()).start(&Grammar::Lark(format!("start: %json {doubling}").into()), &[], &[]);
    assert!(embedded.unwrap_err().to_string().contains("multiply out"));
}

#[test]
fn large_and_recursive_schemas_within_the_limits_compile() {
    let tree = json!({"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}});
    let deep = chain(45, |before| json!({"properties": {"a": before}}));
    for schema in [tree, deep, object_of(1024), json!({"allOf": vec![object_of(20); 8]})] {
        assert!(allowed(&mut start_schema(&schema).unwrap()).contains(&spell("{")[0]));
    }
}

#[test]
fn a_grammar_is_compiled_once_until_others_push_it_out() {
    let (grammars, compilations) = (grammars(reference()), Arc::new(AtomicUsize::new(0)));
    let start = |number: usize| {
        let (factory, count) = (grammars.factory().unwrap(), compilations.clone());
        let counted = move |grammar: &Grammar| {
            count.fetch_add(1, Ordering::SeqCst);
            compile(&factory, grammar, &Memory::new(MEMORY_MAX))
        };
        grammars.compiler.get(&Grammar::Regex(number.to_string().into()), grammars.compile_time_max, counted).unwrap();
        compilations.load(Ordering::SeqCst)
    };
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| assert_eq!(start(0), 1));
        }
    });
    for number in 1..=UNUSED_MAX {
        assert_eq!(start(number), number + 1);
    }
    assert_eq!([start(1), start(0), start(1)], [1, 2, 2].map(|more| UNUSED_MAX + more));
}

#[test]
fn slow_compilations_are_given_up_and_turn_only_new_grammars_away_until_they_end() {
    let (grammars, time_max) = (grammars(reference()), Duration::from_millis(20));
    let start = |pattern: &str| grammars.start(&Grammar::Regex(pattern.into()), &[END], &[]).map(drop);
    let gate = Arc::new(RwLock::new(()));
    let closed = gate.write().unwrap();
    for number in 0..OVERDUE_MAX {
        assert_eq!(start(&format!("quick{number}")), Ok(()));
        let (factory, gate) = (grammars.factory().unwrap(), gate.clone());
        let held = move |grammar: &Grammar| {
            drop(gate.read());
            compile(&factory, grammar, &Memory::new(MEMORY_MAX))
        };
        let outcome = grammars.compiler.get(&Grammar::Regex(format!("slow{number}").into()), time_max, held);
        assert_eq!(outcome.err(), Some(Error::TooSlow(time_max)));
    }
    assert!(matches!(start("slow0"), Err(Error::TooSlow(_))));
    assert_eq!([start("new"), start("quick0")], [Err(Error::Busy), Ok(())]);

    drop(closed);
    let ended = |_| {
        thread::sleep(Duration::from_millis(1));
        start("slow0").is_ok()
    };
    assert!((0..60_000).any(ended));
    assert_eq!(start("new"), Ok(()));
}

#[test]
fn a_pattern_within_every_size_limit_is_refused_for_its_time() {
    // Folding the case of each class visits a million characters.
    let grammar = Grammar::Regex(format!("(?i){}", r"\p{Any}".repeat(20)).into());
    let impatient = grammars(reference()).compiling_within(Duration::from_millis(1));
    let error = impatient.start(&grammar, &[END], &[]).unwrap_err();
    assert_eq!(error.to_string(), "the grammar takes more than 1ms to compile; make it smaller or simpler");
}

#[test]
fn a_panic_while_compiling_is_an_error() {
    let outcome = Compiler::default().get(&Grammar::Regex("x".into()), DEFAULT_COMPILE_TIME_MAX, |_| panic!());
    assert_eq!(outcome.err(), Some(Error::Invalid("the compiler failed".into())));
}

#[test]
fn matchers_of_one_grammar_have_their_own_place_and_stop_tokens() {
    let (grammars, grammar) = (grammars(reference()), Grammar::Regex("x?".into()));
    let x = spell("x")[0];
    let mut first = grammars.start(&grammar, &[END], &[x]).unwrap();
    let mut second = grammars.start(&grammar, &[2], &[]).unwrap();
    assert_eq!([allowed(&mut first), allowed(&mut second)], [vec![END], vec![2, x]]);
}

/// Any one of the allowed tokens.
fn pick(matcher: &mut Matcher, dice: &mut u64) -> Token {
    *dice = dice.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    let allowed = allowed(matcher);
    allowed[(*dice >> 33) as usize % allowed.len()]
}

#[test]
fn the_most_optional_properties_can_all_be_written() {
    let mut schema = object_of(1024);
    schema["additionalProperties"] = false.into();
    let mut matcher = start_schema(&schema).unwrap();
    for token in spell(r#"{"p0":"","p1":"","p1023":""}"#) {
        assert!(allowed(&mut matcher).contains(&token));
        matcher.accept(token).unwrap();
    }
    assert!(matcher.is_finished() && !matcher.compiled.spells_out.load(Ordering::Relaxed));
}

#[test]
fn a_mask_that_is_too_costly_gives_way_to_short_tokens_for_all_who_share_the_grammar() {
    let mut grammars = grammars(reference());
    let mut factory = trie::factory(grammars.file.as_ref(), VOCAB).unwrap();
    factory.limits_mut().step_lexer_fuel = 1;
    grammars.factory = OnceLock::from(Ok(Arc::new(factory)));
    let grammar = Grammar::Lark("start: /([a-c]+-?){1,30}/ <[4]>".into());
    let mut pair = [(); 2].map(|()| grammars.start(&grammar, &[END], &spell("ab")).unwrap());
    let mut expected = [vec![4], spell("-abc")].concat();
    expected.sort();
    for matcher in &mut pair {
        assert_eq!(allowed(matcher), expected);
        assert!(matcher.compiled.spells_out.load(Ordering::Relaxed));
        matcher.accept(4).unwrap();
        assert!(matcher.is_finished());
    }
}

#[test]
fn a_retired_lexer_changes_no_mask() {
    let grammar = Grammar::JsonSchema(json!({"type": "array", "minItems": 30}).to_string().into());
    let [mut steady, mut disturbed] = [(); 2].map(|()| grammars(reference()).start(&grammar, &[END], &[]).unwrap());
    let mut dice = 1;
    for _ in 0..60 {
        disturbed.compiled.lexer().retire();
        assert_eq!(allowed(&mut disturbed), allowed(&mut steady));
        let token = pick(&mut steady, &mut dice);
        steady.accept(token).and(disturbed.accept(token)).unwrap();
    }
}

#[test]
fn sequences_share_a_grammar_and_only_large_ones_wait_for_memory() {
    let mut grammars = grammars(reference());
    grammars.memory = Memory::new(2 * SMALL_BYTES + SMALL_BYTES / 2);
    let start =
        |members: usize| grammars.start(&Grammar::JsonSchema(object_of(members).to_string().into()), &[END], &[]);
    let first = start(280).unwrap();
    let for_one = grammars.memory.used();
    let choices: Vec<_> = (0..100).map(|_| start(280).unwrap()).collect();
    assert!(for_one > SMALL_BYTES && grammars.memory.used() == for_one, "{for_one}");

    assert_eq!(start(300).err(), Some(Error::Busy));
    assert!(start(3).is_ok());
    drop((first, choices));
    assert!(start(300).is_ok());
}

#[test]
fn masks_follow_the_drafts_that_the_grammar_allows_and_a_held_grammar_holds_up_no_other() {
    let grammars = grammars(reference());
    let start = |pattern: &str| grammars.start(&Grammar::Regex(pattern.into()), &[END], &[]).unwrap();
    let answer = |masks: &Masks| masks.read(DEFAULT_COMPILE_TIME_MAX, |next, _| next.clone()).unwrap();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    let holder = Masks::new(start("x+"), &[], move || lock(&released).recv().unwrap_or_default()).unwrap();
    answer(&holder);
    let behind = Masks::new(start("x+"), &[], || {}).unwrap();

    let (mut masks, mut matcher) = (Masks::new(start("abc"), &spell("ac"), || {}).unwrap(), start("abc"));
    let first = matcher.allowed().unwrap();
    matcher.accept(spell("a")[0]).unwrap();
    assert_eq!(answer(&masks), Next::Masks(vec![first, matcher.allowed().unwrap()]));
    spell("abc").into_iter().for_each(|token| masks.accept(token));
    assert_eq!(masks.read(Duration::ZERO, |_, _| ()), None);
    masks.request(&[]);
    assert_eq!(answer(&masks), Next::Finished);

    assert_eq!(behind.read(Duration::ZERO, |_, _| ()), None);
    drop(release);
    assert!(matches!(answer(&behind), Next::Masks(_)));
}
