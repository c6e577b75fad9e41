//! A seeded simulation of the coordinator.
