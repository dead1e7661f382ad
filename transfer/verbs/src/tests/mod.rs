//! The logic, against fake tables and a fake queue.
