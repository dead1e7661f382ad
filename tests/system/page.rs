//! The status page, in headless Chromium, driven over WebDriver.

use serde_json::{Value, json};

use crate::harness::{Client, Home, Mesh, Model, Process};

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
        let found = self.call("element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("element/{id}/value"), json!({"text": format!("{line}\u{e007}")}));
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
