//! The step loop and the servers that both worker roles share.
