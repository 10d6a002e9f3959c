//! Learns the chance that a segment is reused at each age, and from that what keeping it is worth.
//!
//! The odds of a reuse at an age are a product with one factor for each of the segment's features.
//! That is a logistic hazard model, and it is fitted online. It uses no `exp` or `ln`, whose results
//! differ between machines.

use super::age::{AGES, Age, start_of};
use super::history::{ALL_VALUES, Features};

/// The odds at every age before anything is known. Later ages are longer, so older is worth less.
const FIRST_ODDS: f32 = 0.05;
/// A factor moves as if it had already been fitted to this many reuses.
const LEAST_EVIDENCE: f32 = 4.0;
/// Evidence stops growing here, so that the factors follow traffic that changes.
const MOST_EVIDENCE: f32 = 200.0;
/// The same for the first row, which all segments have. It thus follows a change of load quickly,
/// and has enough observations at each age without its neighbours'.
const MOST_COMMON_EVIDENCE: f32 = 20.0;
/// Keeps every product of factors a normal, finite float.
const LARGEST_FACTOR: f32 = 1e3;
/// An observation also counts, by less and less, for this many ages to either side.
const NEIGHBOURS: usize = 2;
/// How many ages ahead a reuse still adds to the worth. Eight ages are 16 times as many requests.
const AGES_AHEAD: usize = 8;

/// For one value of one feature, by age.
#[derive(Clone)]
struct Factors {
    odds: [f32; AGES],
    evidence: [f32; AGES],
}

/// A row for each feature's value, and then one for each of the two pauses.
pub(super) struct ReuseModel(Vec<Factors>);

/// The row and the column of each factor that applies at `age`. A pause's columns count the ages
/// from that pause, so that "comes back after its usual pause" is learned once for all lengths.
fn cells(features: &Features, age: Age) -> impl Iterator<Item = (usize, usize)> {
    let from_pause = move |pause: &Age| (age + AGES / 2).saturating_sub(*pause).min(AGES - 1);
    let pauses = features.pauses.as_ref().map_or(&[][..], |pauses| pauses);
    let values = features.values.iter().map(move |row| (*row, age));
    values.chain((ALL_VALUES..).zip(pauses.iter().map(from_pause)))
}

impl ReuseModel {
    pub(super) fn new() -> Self {
        let neutral = Factors { odds: [1.0; AGES], evidence: [LEAST_EVIDENCE; AGES] };
        Self(vec![neutral; ALL_VALUES + 2])
    }

    /// The chance that a segment which has reached `age` is reused before the next age.
    fn chance(&self, features: &Features, age: Age) -> f32 {
        let factors = cells(features, age).map(|(row, column)| self.0[row].odds[column]);
        let odds = FIRST_ODDS * factors.product::<f32>();
        odds / (1.0 + odds)
    }

    /// Observes that the `share` of a segment was `reused` at `age`, or else outlived that age.
    pub(super) fn observe(&mut self, features: &Features, age: Age, reused: bool, share: f32) {
        let chance = self.chance(features, age);
        let evidence = share * chance * (1.0 - chance);
        // One Newton step, which the factors divide so that the least certain moves the most.
        let doubts = cells(features, age).map(|(row, column)| 1.0 / self.0[row].evidence[column]);
        let error = share * (f32::from(reused) - chance) / (1.0 + evidence * doubts.sum::<f32>());
        for (row, column) in cells(features, age) {
            let (reach, most) =
                if row == 0 { (0, MOST_COMMON_EVIDENCE) } else { (NEIGHBOURS, MOST_EVIDENCE) };
            let factors = &mut self.0[row];
            for near in column.saturating_sub(reach)..AGES.min(column + reach + 1) {
                let weight = 1.0 - near.abs_diff(column) as f32 / (NEIGHBOURS + 1) as f32;
                let known = (factors.evidence[near] + weight * evidence).min(most);
                // This is close to `exp(weight * error / known)`.
                let step = (2.0 * known + weight * error) / (2.0 * known - weight * error);
                factors.evidence[near] = known;
                factors.odds[near] =
                    (factors.odds[near] * step).clamp(1.0 / LARGEST_FACTOR, LARGEST_FACTOR);
            }
        }
    }

    /// The worth of a segment that the present request is about to use.
    pub(super) fn first_worth(&self, features: &Features) -> f32 {
        self.gittins_index(features, 0, 1.0)
    }

    /// The worth of a segment that the present request has passed over, somewhere within `age`.
    pub(super) fn worth(&self, features: &Features, age: Age) -> f32 {
        self.gittins_index(features, age, 0.5 - 0.5 / length_of(age))
    }

    /// The hits to expect from an entry for each request that it is kept, if it is evicted at the
    /// best later age. The share `left` of its present `age` is still to come.
    fn gittins_index(&self, features: &Features, age: Age, left: f32) -> f32 {
        let (mut not_reused, mut hits, mut requests_kept, mut best) = (1.0, 0.0, 0.0, 0.0f32);
        for later in age..(age + AGES_AHEAD).min(AGES - 1) {
            let part = if later == age { left } else { 1.0 };
            let chance = part * self.chance(features, later);
            requests_kept += not_reused * part * length_of(later) * (1.0 - chance / 2.0);
            hits += not_reused * chance;
            not_reused *= 1.0 - chance;
            if requests_kept > 0.0 {
                best = best.max(hits / requests_kept);
            }
        }
        best
    }
}

/// In requests.
fn length_of(age: Age) -> f32 {
    (start_of(age + 1) - start_of(age)) as f32
}
