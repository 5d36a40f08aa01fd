use super::*;

#[test]
fn slots_are_sparse_only_where_memory_allows() {
    assert_eq!(slots(1000, 0), 2048);
    assert_eq!(slots(1000, 16 * KIB), 4096);
    assert_eq!(slots(1000, usize::MAX), 32 << 10);
    assert_eq!(slots(100_000, usize::MAX), 256 << 10);
}

#[test]
fn tables_start_with_a_share_of_the_memory_that_has_a_cap() {
    assert_eq!([MIB, usize::MAX].map(first_allowance), [256 * KIB, 4 * MIB]);
    assert_eq!([MIB, usize::MAX].map(front_allowance), [128 * KIB, MIB]);
    assert_eq!(partition_allowance(8 * MIB), 7 * MIB);
}

#[test]
fn the_keys_are_estimated_once_enough_have_come_back() {
    // One lookup in a hundred finds one of 500 groups, so those are a hundredth of the keys.
    let mut returns = Revisits::default();
    returns.add(1000, 500, 10);
    assert_eq!(keys(Revisits::default(), returns, 1000), None);
    assert_eq!(keys(returns, returns, 1000), Some(50_000));
}

#[test]
fn an_estimate_that_keeps_rising_is_trusted_only_near_the_groups() {
    let (mut earlier, mut latest) = (Revisits::default(), Revisits::default());
    earlier.add(10_000, 10_000, 1000);
    latest.add(10_000, 20_000, 1000);
    assert_eq!(keys(earlier, latest, 30_000), None);
    assert_eq!(keys(earlier, latest, 40_000), Some(150_000));
    assert_eq!(keys(latest, earlier, 30_000), Some(150_000));
}

#[test]
fn the_largest_table_leaves_room_for_its_own_flush_until_the_first_spill() {
    let largest = |outflow| largest_table(16 * MIB, outflow, false, true);
    assert_eq!(largest(Outflow::Nowhere), 10 * MIB);
    assert_eq!(largest(Outflow::Pages(6 * MIB)), 4 * MIB);
    assert_eq!(largest(Outflow::Pages(15 * MIB)), 0);
    assert_eq!(largest(Outflow::Disk), 12 * MIB);
}

#[test]
fn the_largest_table_has_a_cap_if_rows_can_skip_it() {
    let largest =
        |overflowed, can_pass| largest_table(800 * MIB, Outflow::Nowhere, overflowed, can_pass);
    assert_eq!(largest(false, true), 48 * MIB);
    assert_eq!(largest(true, true), 16 * MIB);
    assert_eq!(largest(true, false), 500 * MIB);
}

const FULL: FullTable = FullTable {
    groups: 20_000,
    group_size: 32,
    allowance: MIB,
    keys: Some(80_000),
    state_grew: false,
    can_pass: true,
};

#[test]
fn a_full_table_grows_if_all_the_keys_would_fit() {
    assert_eq!(grow(FULL, 4 * MIB), Some(Growth { allowance: 4 * MIB, expected: 90_000 }));
    assert_eq!(grow(FULL, 3 * MIB), None);
    assert_eq!(grow(FullTable { allowance: 4 * MIB, ..FULL }, 4 * MIB), None);
}

#[test]
fn a_table_whose_keys_never_come_back_grows_only_if_it_has_few_groups() {
    let unknown = FullTable { keys: None, ..FULL };
    assert_eq!(grow(unknown, 64 * MIB), None);
    let few = FullTable { groups: 8, group_size: 100 * KIB, ..unknown };
    assert_eq!(grow(few, 64 * MIB), Some(Growth { allowance: 2 * MIB, expected: 9 }));
}

#[test]
fn states_that_grow_get_a_larger_table_only_if_rows_cannot_skip_it() {
    let lists = FullTable { state_grew: true, ..FULL };
    assert_eq!(grow(lists, 64 * MIB), None);
    assert!(grow(FullTable { can_pass: false, ..lists }, 64 * MIB).is_some());
}

#[test]
fn there_is_room_for_keys_whose_groups_and_slots_fit() {
    let needed = 1024 * 24 + 2048 * 4;
    assert_eq!(room_for(1024, 24, needed - 1), None);
    assert_eq!(room_for(1024, 24, needed), Some(Growth { allowance: needed, expected: 1152 }));
    assert_eq!(room_for(1024, 24, MIB).unwrap().allowance, 2 * needed);
    assert_eq!(room_for(MAX_GROUPS + 1, 1, usize::MAX), None);
}

#[test]
fn capacity_doubles_or_goes_to_what_is_expected() {
    let next = |groups, expected| capacity(groups, 32, Growth { allowance: 1 << 30, expected });
    assert_eq!(next(0, 0).unwrap().0, MIN_GROUPS);
    assert_eq!(next(1000, 0).unwrap().0, 2000);
    assert_eq!(next(1000, 50_000).unwrap().0, 50_000);
    assert_eq!(next(MAX_GROUPS, 0), None);
}

#[test]
fn the_last_growth_takes_the_whole_allowance_with_its_copy() {
    let growth = Growth { allowance: MIB, expected: 0 };
    let (last, _) = capacity(7000, 32, growth).unwrap();
    let held = table_bytes(last, 32) + 7000 * 32;
    assert!((MIB / 16 * 15..=MIB).contains(&held), "{held}");
    assert_eq!(capacity(last, 32, growth), None);
}

#[test]
fn rows_skip_a_table_that_saved_less_than_a_third_of_their_bytes() {
    let passed = Yield { rows: 100, bytes: 3000 };
    assert_eq!(bypass(Yield { rows: 1000, bytes: 20_000 }, passed), 0);
    assert_eq!(bypass(Yield { rows: 1000, bytes: 20_001 }, passed), 32_000);
}

#[test]
fn a_table_is_closed_if_it_has_the_keys_of_a_third_of_the_rows() {
    assert!(closes(100, 300));
    assert!(!closes(100, 301));
    let largest = 2 * MIB;
    assert_eq!(grow_to_close(FULL, largest), Some(Growth { allowance: largest, expected: 80_000 }));
    assert_eq!(grow_to_close(FullTable { keys: Some(200_000), ..FULL }, largest), None);
    assert_eq!(grow_to_close(FullTable { keys: None, ..FULL }, largest), None);
    assert_eq!(grow_to_close(FULL, MIB), None);
}

#[test]
fn the_first_level_has_fewer_partitions_if_the_groups_are_known_to_be_few() {
    let bytes = [Some(MIB), Some(12 * MIB), Some(1 << 30), None];
    assert_eq!(bytes.map(|bytes| first_fanout(4 * MIB, bytes)), [64, 128, 256, 256]);
}

#[test]
fn a_partial_operator_passes_rows_on_if_grouping_removed_under_a_fifth() {
    assert_eq!(pass_on(1000, 800), 0);
    assert_eq!(pass_on(1000, 801), 801 * 32);
}

#[test]
fn each_try_of_a_large_table_waits_four_times_as_long_as_the_last() {
    for (tries, limits) in [(0, 4), (1, 16), (2, 64)] {
        assert!(tries_large_table(limits << 20, MIB, tries));
        assert!(!tries_large_table((limits << 20) - 1, MIB, tries));
    }
    assert!(!tries_large_table(u64::MAX, MIB, 40));
}

#[test]
fn the_fanout_is_what_the_input_needs_and_the_memory_affords() {
    assert_eq!([256 * KIB, MIB, 4 * MIB].map(|total| fanout(total, None)), [16, 64, 256]);
    assert_eq!([1, 5, u64::MAX].map(|tables| fanout(4 * MIB, Some(tables))), [8, 32, 256]);
    assert_eq!(fanout(0, None), MIN_FANOUT);
}

#[test]
fn each_partition_gets_four_to_eight_pages_within_the_sizes_that_a_page_may_have() {
    assert_eq!([2 * MIB, 4 * MIB - 1].map(|budget| page_size(budget, 256)), [2 * KIB; 2]);
    assert_eq!([0, usize::MAX].map(|budget| page_size(budget, 256)), [MIN_PAGE, MAX_PAGE]);
}

#[test]
fn memory_is_set_aside_for_merging_unless_there_is_too_little() {
    assert_eq!([256 * KIB, MIB, usize::MAX].map(merge_reserve), [0, 128 * KIB, 64 * MIB]);
}

#[test]
fn merging_must_halve_the_pages_unless_less_would_keep_them_off_the_disk() {
    let sample = |after| Merged { before: 100, after, least: 0 };
    let pays = |after, bytes, room| merging_pays(sample(after), Resident { bytes, room }, 16 * MIB);
    assert!(pays(50, 2 * MIB, 10 * MIB));
    assert!(!pays(51, 2 * MIB, 10 * MIB));
    assert!(pays(75, 10 * MIB, 2 * MIB));
    assert!(!pays(85, 10 * MIB, 2 * MIB), "the groups take over half the memory");
    assert!(!pays(95, 4 * MIB, MIB), "next to nothing is gained");
    let (packed, pages) =
        (Merged { least: 85, ..sample(75) }, Resident { bytes: 10 * MIB, room: 0 });
    assert!(!merging_pays(packed, pages, 16 * MIB), "only their records take less than half");
}

#[test]
fn the_next_merge_is_due_before_the_pages_run_out() {
    let interval = |bytes, room, merged| merge_interval(Resident { bytes, room }, merged, 64 * MIB);
    assert_eq!(interval(4 * MIB, 40 * MIB, true), 8 * MIB);
    assert_eq!(interval(4 * MIB, 40 * MIB, false), 2 * MIB);
    assert_eq!(interval(0, 40 * MIB, true), MIB);
    assert_eq!(interval(40 * MIB, 4 * MIB, true), 3 * MIB);
    assert_eq!(interval(40 * MIB, 0, true), MIB);
}

#[test]
fn combine_reads_the_other_operator_at_once_if_it_is_small_or_many_are_kept() {
    assert!(absorbs_at_once(4 << 20, 1 << 20, 0));
    assert!(!absorbs_at_once(5 << 20, 0, 0));
    assert!(!absorbs_at_once(2 << 20, 2 << 20, 63));
    assert!(absorbs_at_once(1 << 30, 1 << 30, 64));
}

#[test]
fn space_is_given_back_more_often_from_large_runs() {
    assert_eq!([100 << 10, 4 << 20].map(|bytes| release_interval(256, bytes)), [64, 32]);
    assert_eq!(release_interval(1, 4 << 20), 1);
}

#[test]
fn an_array_of_groups_is_small_or_in_proportion_to_them() {
    assert_eq!([3, 100_000].map(direct_range), [2048, 800_000]);
}

#[test]
fn a_batch_of_output_is_a_small_part_of_the_limit() {
    assert_eq!([MIB, usize::MAX].map(output_bytes), [128 * KIB, MIB]);
}
