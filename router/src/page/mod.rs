//! The status page. Its files hold nothing about the mesh, so they need no key: the script asks the API for the rest.

use axum::http::header;
use axum::routing::get;

/// Nothing from another origin, nothing inline, and no string ever parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/page/common.js", "text/javascript; charset=utf-8", include_str!("common.js")),
    ("/page/mesh.js", "text/javascript; charset=utf-8", include_str!("mesh.js")),
    ("/page/chat.js", "text/javascript; charset=utf-8", include_str!("chat.js")),
];

pub(crate) fn routes<State: Clone + Send + Sync + 'static>() -> axum::Router<State> {
    FILES.into_iter().fold(axum::Router::new(), |routes, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

pub(crate) fn has(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}
