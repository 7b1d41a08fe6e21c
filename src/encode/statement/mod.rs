//! The INSERT statement of a plan, the block that it sends, and the query for CHECK constraints.

pub mod check_query;
pub mod derived;
pub mod insert;
pub mod seal;
#[cfg(test)]
mod tests;
