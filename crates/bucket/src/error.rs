//! Says what went wrong without repeating the server's answer, which can quote the request with its session token.

use std::error::Error;
use std::io::{self, ErrorKind};

use object_store::RetryError;
use object_store::client::HttpError;

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn request(error: &object_store::Error) -> Option<&RetryError> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

pub(crate) fn status(error: &object_store::Error) -> Option<u16> {
    Some(request(error)?.status()?.as_u16())
}

/// No error here has the kind `InvalidData`: a broken connection says nothing about an object.
pub(crate) fn explain(error: &object_store::Error) -> io::Error {
    let Some(status) = request(error).and_then(RetryError::status) else {
        let innermost = causes(error).last().unwrap_or(error);
        if causes(error).any(<dyn Error>::is::<HttpError>) {
            return io::Error::other(format!("cannot reach S3: {innermost}"));
        }
        let problem = format!("the answer is not an S3 server's ({innermost}); check AWS_REGION and AWS_ENDPOINT_URL");
        return io::Error::new(ErrorKind::InvalidInput, problem);
    };
    let (kind, advice) = match status.as_u16() {
        401 | 403 => (ErrorKind::PermissionDenied, "; check the AWS_* keys or role, and what they may do"),
        404 => (ErrorKind::NotFound, "; the bucket has to exist"),
        412 => (ErrorKind::Other, "; the object was replaced while it was being read"),
        408 | 429 | 500.. => (ErrorKind::Other, ""),
        _ => (ErrorKind::InvalidInput, "; check AWS_REGION, AWS_ENDPOINT_URL and AWS_SESSION_TOKEN"),
    };
    let code = request(error).and_then(RetryError::body).and_then(code);
    let code = code.or(status.canonical_reason()).unwrap_or_default();
    io::Error::new(kind, format!("S3 answered {} {code}{advice}", status.as_u16()))
}

fn code(body: &str) -> Option<&str> {
    let (code, _) = body.split_once("<Code>")?.1.split_once("</Code>")?;
    (code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphanumeric())).then_some(code)
}
