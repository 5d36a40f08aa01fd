use memctx::{Bump, Context, Family, allocator_api2::alloc::Allocator};

struct Text;
impl Family for Text {
    type Of<'a, A: Allocator + Copy + 'a> = &'a str;
}

fn reference_in_the_error(cx: &Context<Bump>) {
    let _ = cx.try_branch::<Text, _>(|cx| Err(cx.alloc_str("gone")));
}

fn reference_in_a_captured_variable(cx: &'static Context<Bump>) {
    let mut kept = "";
    let _ = cx.try_branch::<Text, _>(|cx| {
        kept = cx.alloc_str("gone");
        Err(())
    });
}

fn handle_in_a_captured_variable(cx: &Context<Bump>) {
    let mut kept = None;
    let _ = cx.try_branch::<Text, _>(|cx| {
        kept = Some(cx);
        Err(())
    });
}

fn inner_success_out_of_an_outer_failure(cx: &Context<Bump>) {
    let _ = cx.try_branch::<Text, _>(|cx| Err(cx.try_branch::<Text, ()>(|cx| Ok(cx.alloc_str("")))));
}

fn main() {}
