//! Ages on a logarithmic scale. Time is counted in requests, so nothing depends on their rate.

/// How many ages there are. The last starts after 12 million requests, and never ends.
pub(super) const AGES: usize = 48;

/// A range of request counts. The ages start at 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
pub(super) type Age = usize;

/// The age of something that was used so many `requests` ago.
pub(super) fn age_after(requests: u64) -> Age {
    if requests < 4 {
        return requests as Age;
    }
    let power = requests.ilog2() as usize;
    (2 * power + (requests >> (power - 1) & 1) as usize).min(AGES - 1)
}

/// After how many requests `age` starts.
pub(super) fn start_of(age: Age) -> u64 {
    if age < 4 { age as u64 } else { (2 + age as u64 % 2) << (age / 2 - 1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_age_ends_where_the_next_starts() {
        for age in 1..AGES {
            assert_eq!([age_after(start_of(age) - 1), age_after(start_of(age))], [age - 1, age]);
        }
        assert_eq!(age_after(u64::MAX), AGES - 1);
    }
}
