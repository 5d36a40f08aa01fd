use memctx::{AllocSet, Bump, Root, allocator_api2::vec::Vec};

fn reference_past_reset(mut root: Root) {
    let value = root.alloc(1);
    root.reset();
    *value = 2;
}

fn collection_past_reset(mut root: Root) {
    let _list = Vec::<u8, _>::new_in(root.overdraft());
    root.reset();
}

fn reference_past_drop(root: &Root) -> u8 {
    let child = root.child("row", Bump::new()).unwrap();
    let value = child.alloc(1);
    drop(child);
    *value
}

fn child_past_reset_of_parent(mut root: Root) {
    let _child = root.child("row", Bump::new()).unwrap();
    root.reset();
}

fn reference_past_reset_of_ancestor(mut root: Root) {
    let kept = root.child("agg", AllocSet::new()).unwrap().keep();
    let value = kept.child("group", Bump::new()).unwrap().keep().alloc(1);
    root.reset();
    *value = 2;
}

fn reference_out_of_scope(mut root: Root) {
    root.scope(|cx| cx.alloc(1));
}

fn cleanup_that_borrows(root: Root) {
    let value = root.alloc(1);
    root.on_reset(move || *value = 2).unwrap();
}

fn main() {}
