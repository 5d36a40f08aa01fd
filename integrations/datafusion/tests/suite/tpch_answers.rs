//! The 22 queries of TPC-H.

use memctx::{Account, Limit};

use crate::answers::assert_same;
use crate::support::{BATCH_ROWS, eventually, nodes, run, state, stock};
use crate::{MIB, tpch};

#[tokio::test(flavor = "multi_thread")]
async fn all_give_the_answers_of_stock_datafusion() {
    let server = Account::new("server", Limit::hard(32 * MIB));
    let (ours, stock) = (memctx_datafusion::session_from(&server, state(4)), stock(4));
    for name in tpch::TABLES {
        let table = tpch::table(&tpch::batches(name, 0.02, BATCH_ROWS), 4);
        ours.register_table(name, table.clone()).unwrap();
        stock.register_table(name, table).unwrap();
    }
    for number in 1..=22 {
        let (sql, name) = (tpch::query(number), format!("query {number}"));
        let (found, expected) = (run(&ours, &sql).await.unwrap(), run(&stock, &sql).await.unwrap());
        assert!(expected.rows() > 0, "{name}");
        assert_same(&found, &expected, 0, &name);
        let is_replaced = !nodes(&found.plan, "MemctxAggregateExec").is_empty();
        assert_eq!(
            is_replaced,
            sql.contains("group by") || [2, 17, 20].contains(&number),
            "{name}"
        );
    }
    eventually("all is released", || server.used() == 0).await;
}
