//! The status page, in headless Chromium, driven over WebDriver.

use serde_json::{Value, json};

use crate::harness::{Client, Home, Mesh, Model, Process, Signal, wait_until};

const MARKUP: &str = "<img/src=x><b>bold</b>";

struct Browser {
    driver: Client,
    session: String,
    process: Process,
    _home: Home,
}

impl Browser {
    fn open(url: &str) -> Self {
        let home = Home::new();
        let process = Process::spawn(home.command("chromedriver").arg("--port=0").env("TMPDIR", home.path()));
        let port = process.printed("ChromeDriver was started successfully on port ");
        let driver = Client::new(&format!("127.0.0.1:{}", port.trim_end_matches('.')));
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --remote-debugging-pipe";
        // Chromium will not start its sandbox as root.
        let as_root = rustix::process::geteuid().is_root().then_some("--no-sandbox");
        let args: Vec<_> = flags.split_whitespace().chain(as_root).collect();
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}});
        let session = driver.post("/session", &wanted)["value"]["sessionId"].as_str().unwrap().into();
        let browser = Self { driver, session, process, _home: home };
        browser.call("url", json!({"url": url}));
        browser
    }

    fn call(&self, command: &str, body: Value) -> Value {
        self.driver.post(&format!("/session/{}/{command}", self.session), &body)["value"].take()
    }

    fn run(&self, script: &str) -> Value {
        self.call("execute/sync", json!({"script": script, "args": []}))
    }

    /// Types a line into a field, and presses Enter.
    fn enter(&self, selector: &str, line: &str) {
        let found = self.element(selector);
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("element/{id}/value"), json!({"text": format!("{line}\u{e007}")}));
    }

    fn element(&self, selector: &str) -> Value {
        self.call("element", json!({"using": "css selector", "value": selector}))
    }

    fn text(&self, selector: &str) -> String {
        self.run(&format!("return document.querySelector('{selector}').innerText")).as_str().unwrap().into()
    }

    /// Waits until the page has asked `/ready` twice more, so that a whole poll has been drawn.
    fn wait_for_a_poll(&self) {
        self.run("performance.clearResourceTimings()");
        let polls = "return performance.getEntriesByName(origin + '/ready').length";
        wait_until("two polls", || self.run(polls).as_u64() >= Some(2));
    }

    fn wait_to_see(&self, selector: &str, text: &str) {
        let script =
            format!("const it = document.querySelector('{selector}'); return it?.checkVisibility() && it.innerText");
        let shows = || self.run(&script).as_str().filter(|shown| shown.contains(text)).map(drop);
        self.process.wait_for(&format!("{text:?} in {selector}"), shows);
    }
}

#[test]
fn the_page_asks_for_the_key_shows_the_mesh_and_keeps_markup_as_text() {
    let flags = format!("--api-key sesame --served-model-name {MARKUP} --chat-template {{{{messages[-1].content}}}}");
    let mesh = Mesh::up(&Model::small("deepseek_v3"), &flags);
    assert_eq!(["/", "/metrics", "/page/other"].map(|path| mesh.try_get(path).unwrap().0), [200, 401, 401]);
    let browser = Browser::open(&mesh.url);
    browser.wait_to_see("#unlock", "needs its API key");
    browser.wait_for_a_poll();
    browser.wait_to_see("#health", "Serving");
    browser.enter("#key", "wrong");
    browser.wait_to_see("#unlock", "refused");
    browser.enter("#key", "sesame");
    browser.wait_to_see("#model", MARKUP);
    browser.wait_to_see("#prefill", "prefill-");
    browser.wait_to_see("#decode", "decode-");

    // A grammar makes the model itself write the markup.
    browser.run(&format!(
        "const real = fetch;
        window.fetch = (path, options) => real(path, {{
            ...options, body: options.body && JSON.stringify({{...JSON.parse(options.body), regex: '{MARKUP}'}})
        }});"
    ));
    browser.enter("#prompt", MARKUP);
    browser.wait_to_see(".stage.prefill", "prefill-");
    browser.wait_to_see(".stage.decode", "decode-");
    assert_eq!(browser.run("return document.querySelector('.answer .text').textContent"), MARKUP);
    assert_eq!(browser.run("return document.querySelectorAll('#model *, .question *, .text *').length"), 0);

    let foreign = "return performance.getEntriesByType('resource').filter(it => !it.name.startsWith(origin)).length";
    assert_eq!(browser.run(foreign), 0);
    assert_eq!(browser.run("try { document.body.innerHTML = '<p>' } catch (error) { return error.name }"), "TypeError");
}

#[test]
fn the_page_tells_a_sick_mesh_from_a_well_one() {
    let mesh = Mesh::router(&Model::small("llama"), "--without-prefill wait");
    let browser = Browser::open(&mesh.url);
    browser.wait_to_see("#health", "Not serving: no decode worker has joined");
    // A decode worker that is ready is not enough here.
    let _decode = mesh.worker("decode", "");
    browser.wait_to_see("#decode small", "1 up");
    browser.wait_to_see("#health", "prefill");
    assert!(!mesh.passes("/ready"));

    let prefill = mesh.worker("prefill", "--max-num-seqs 1");
    browser.wait_to_see("#health", "Serving");
    browser.run("getSelection().selectAllChildren(document.querySelector('#decode .id'))");
    browser.wait_for_a_poll();
    assert!(browser.run("return getSelection().toString()").as_str().unwrap().starts_with("decode-"));

    // A frozen worker keeps its link for a while, so it is given what it has room for, and the rest wait.
    prefill.signal(Signal::STOP);
    let prompts: Vec<_> = (0..40).map(|token| vec![token; 200]).collect();
    let _request = mesh.begin("/v1/completions", &json!({"prompt": prompts, "max_tokens": 1}));
    browser.wait_to_see("#prefill small", "0 of 1 up");
    browser.wait_to_see("#prefill .tag", "unreachable");
    wait_until("the queue to show", || browser.text("#queue b").parse::<u32>().is_ok_and(|queued| queued > 0));

    mesh.process.signal(Signal::KILL);
    browser.wait_to_see("#health", "The router does not answer");
    let shown = browser.text(".column");
    assert!(["/s", "up", "running", "queue"].iter().all(|figure| !shown.contains(figure)), "{shown}");
}

#[test]
fn the_chat_box_loses_nothing_and_says_what_happened() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let browser = Browser::open(&mesh.url);
    browser.wait_to_see("#chat", "Temperature");
    browser.enter("#prompt", "Keep me");
    browser.wait_to_see(".error", "no decode worker");
    assert_eq!(browser.run("return document.querySelector('#prompt').value"), "Keep me");

    // The request is held until the test lets it go, and its answer begins with the comment that a long wait brings.
    let _decode = mesh.worker("decode", "");
    browser.wait_to_see("#health", "Serving");
    browser.run(
        "const real = fetch, held = new Promise((resolve) => window.release = resolve);
        window.fetch = async (path, options) => {
            if (!options.body) return real(path, options);
            window.sent = JSON.parse(options.body);
            await held;
            const body = JSON.stringify({...sent, max_tokens: 3, ignore_eos: true});
            return new Response(': keep-alive\\n\\n' + await (await real(path, {...options, body})).text());
        };
        document.querySelector('#clear').click();",
    );
    let (down, up) = (json!({"type": "pointerDown", "button": 0}), json!({"type": "pointerUp", "button": 0}));
    let to_button = json!({"type": "pointerMove", "origin": browser.element("#send"), "x": 0, "y": 0});
    let double_click = json!({"type": "pointer", "id": "mouse", "actions": [to_button, down, up, down, up]});
    browser.call("actions", json!({"actions": [double_click]}));
    browser.wait_to_see(".answer", "Waiting for the first token");
    assert_eq!(browser.run("release(); return sent.temperature"), 0.2);
    browser.wait_to_see(".answer", "3 out");
    let answer = browser.text(".answer");
    assert!(answer.contains("Cut off at the limit") && !answer.contains("Waiting"), "{answer}");
}

#[test]
fn the_chat_box_attaches_a_picture() {
    let model = crate::images::with_tower("qwen3_5");
    let mesh = Mesh::up(&model, "--prefill 0 --encode 1 --max-model-len 128");
    let browser = Browser::open(&mesh.url);
    browser.wait_to_see("#encode", "Images encoded: 0");
    let input = browser.element("#pictures");
    let id = input.as_object().unwrap().values().next().unwrap().as_str().unwrap();
    browser.call(&format!("element/{id}/value"), json!({"text": crate::images::picture("grey.png")}));
    browser.wait_to_see("#attached", "grey.png");
    browser.enter("#prompt", "What is this?");
    browser.wait_to_see(".question", "grey.png");
    browser.wait_to_see(".receipt", "tokens in");
    browser.wait_to_see("#encode", "Images encoded: 1");
}
