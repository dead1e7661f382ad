//! The storage tier: pages in a folder or an S3 bucket.
