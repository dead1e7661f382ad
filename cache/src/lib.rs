//! The page pool and its prefix cache.
