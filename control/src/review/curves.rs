//! Each Episode's progress unit by unit, thinned to what a plot can show.

use std::collections::HashMap;

use openchia_protocol::{
    episode::Judgement,
    evidence::{Event, Record},
};

const MAX_POINTS: usize = 200;
const MAX_CURVES: usize = 1000;

#[derive(Default)]
pub struct Curves(HashMap<String, Curve>);

#[derive(Default)]
struct Curve {
    /// One unit in two to the power of this is kept.
    thinning: u32,
    points: Vec<Judgement>,
}

impl Curves {
    pub fn add(&mut self, record: &Record) {
        let (Event::Unit(unit), Some(sandbox)) = (&record.event, &record.sandbox) else { return };
        if self.0.len() >= MAX_CURVES
            && !self.0.contains_key(sandbox)
            && sandbox != openchia_protocol::evidence::MAIN_SANDBOX
        {
            return;
        }
        let Curve { thinning, points } = self.0.entry(sandbox.clone()).or_default();
        // The latest is always there, until the next comes.
        points.pop_if(|last| last.index.trailing_zeros() < *thinning);
        if points.len() == MAX_POINTS {
            *thinning += 1;
            points.retain(|point| point.index.trailing_zeros() >= *thinning);
        }
        points.push(unit.judgement.clone());
    }

    pub fn of(&self, sandbox: &str) -> &[Judgement] {
        self.0.get(sandbox).map_or(&[], |curve| &curve.points)
    }
}
