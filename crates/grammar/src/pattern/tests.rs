use fancy_regex::Regex;

use super::*;

/// Every string of `letters` up to `len` long.
fn strings(letters: &str, len: usize) -> Vec<String> {
    let mut all = vec![String::new()];
    let mut shorter = 0;
    while all[shorter].chars().count() < len {
        let longer: Vec<_> = letters.chars().map(|letter| format!("{}{letter}", all[shorter])).collect();
        all.extend(longer);
        shorter += 1;
    }
    all
}

/// As the compiler reads them.
fn matcher(pattern: &str) -> impl FnMut(&str) -> bool + use<> {
    let compile = |part: Result<String, Obstacle>| {
        let mut builder = llguidance::derivre::RegexBuilder::new();
        let expression = builder.mk_regex_for_serach(&llguidance::regex_to_lark(&part.unwrap(), "dw")).unwrap();
        builder.to_regex(expression)
    };
    let mut parts: Vec<_> = conjuncts(pattern, &mut Fuel::default()).into_iter().map(compile).collect();
    move |text| parts.iter_mut().all(|part| part.is_match(text))
}

#[test]
fn a_pattern_without_its_lookarounds_matches_the_same_strings() {
    let cases = [
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,2}0*$)$", "-.01", 6),
        (r"^(?!\.)(?!.*\.\.)[a.]*a@a$", "a.@", 7),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", "P1WDTH", 5),
        (r"^(?=.*[A-Z])(?=.*\d).{3,}$", "aB1", 5),
        (r"^((?!ab).)*$", "abé", 6),
        (r"^a{2}(?!00|01)\d{2,3}$", "a012", 5),
        (r"^[a-]+(?<!-)$", "a-b", 5),
        (r"(?<=a)b(?!(?!c)[b-c]*a)", "abc", 6),
        (r"\bab\B", "ab -", 5),
        (r"(?:^|,)a(?:,|$)b?", "ab,", 5),
        (r"^(?:a*|b?)*(?=c)(?!c)", "abc", 3),
    ];
    for (pattern, letters, len) in cases {
        let (mut ours, theirs) = (matcher(pattern), Regex::new(pattern).unwrap());
        for text in strings(letters, len) {
            assert_eq!(ours(&text), theirs.is_match(&text).unwrap(), "{pattern} on {text}");
        }
    }
}

#[test]
fn javascripts_and_pythons_spellings_are_read() {
    for (pattern, yes, no) in [
        (r#"^a\-\/\é\ \"$"#, "a-/é \"", "a"),
        (r"^[\w-.]+[A-Z0-9-_][[&&~~]$", "a-._[", "a-._^"),
        (r"^[+-\d]$", "-", ","),
        (r"^\uD83D\uDE00\u00e9\u{e9}\x41\cJ[^]\Z", "😀ééA\n\n", "😀"),
        (r"^{a}x{,2}(?<year>\d)(?P<stop>b)$", "{a}xx1b", "{a}xxx1b"),
        (r"^[[:alpha:]]\d.$", "a1é", "a١\r"),
        (r"(?i)^ab\p{Greek}$", "ABλ", "abc"),
    ] {
        let mut matches = matcher(pattern);
        assert!(matches(yes) && !matches(no), "{pattern}");
    }
}

#[test]
fn what_cannot_be_made_plain_says_why() {
    for (pattern, why) in [
        (r"(a)\1", "backreference"),
        (r"(?<=ab)c", "lookbehind"),
        (r"(?i)(?!a)", "flag `i`"),
        (r"(a", "syntax"),
        (r"[\ud800-\udfff]", "syntax"),
        (r"^(?![ab]{20}a)", "too many states"),
        (r"(?=a)(?:(?:a?){1000}){1000}", "too many states"),
    ] {
        let parts = conjuncts(pattern, &mut Fuel::default());
        assert!(parts.iter().any(|part| part.as_ref().is_err_and(|text| text.contains(why))), "{pattern}: {parts:?}");
    }
}
