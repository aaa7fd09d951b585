#include "engine/scheduler/page_pool.h"

#include <gtest/gtest.h>

namespace tailrace {
namespace {

std::int32_t make_idle(PagePool& pool, const std::string& key) {
  const std::int32_t page = pool.allocate();
  pool.publish(page, key);
  pool.release(page);
  return page;
}

TEST(PageKey, DiffersByEachPart) {
  const std::vector<std::int32_t> tokens = {1, 2, 3};
  const std::vector<std::int32_t> others = {1, 2, 4};
  EXPECT_EQ(page_key(7, tokens, "a"), page_key(7, tokens, "a"));
  EXPECT_NE(page_key(7, tokens, "a"), page_key(8, tokens, "a"));
  EXPECT_NE(page_key(7, tokens, "a"), page_key(7, others, "a"));
  EXPECT_NE(page_key(7, tokens, "a"), page_key(7, tokens, "b"));
}

TEST(PrefixIndex, NeverNamesTwoPrefixesAlike) {
  PrefixIndex index(1);
  const PrefixId first = index.insert("a", 0);
  index.erase(0);
  EXPECT_FALSE(index.find("a"));
  EXPECT_NE(index.insert("b", 0), first);
  EXPECT_NE(first, kEmptyPrefix);
}

TEST(PagePool, ReusesATouchedPageBeforeAFreshOne) {
  PagePool pool(100, 0);
  pool.allocate();
  const std::int32_t page = pool.allocate();
  pool.release(page);
  EXPECT_EQ(pool.allocate(), page);
  EXPECT_EQ(pool.in_use(), 2);
}

TEST(PagePool, EvictsThePageIdleLongestAndOnlyWhenItMust) {
  PagePool pool(3, 3);
  const std::int32_t first = make_idle(pool, "a");
  const std::int32_t second = make_idle(pool, "b");
  pool.share(first);
  pool.release(first);
  pool.allocate();
  EXPECT_EQ(pool.idle(), 2);
  EXPECT_EQ(pool.allocate(), second);
  EXPECT_TRUE(pool.find("a"));
  EXPECT_FALSE(pool.find("b"));
}

TEST(PagePool, BoundsItsIdlePages) {
  PagePool pool(10, 2);
  for (const char* key : {"a", "b", "c"}) make_idle(pool, key);
  EXPECT_EQ(pool.idle(), 2);
  EXPECT_FALSE(pool.find("a"));
  EXPECT_EQ(pool.available(), 10);
}

TEST(PagePool, KeepsASharedPageUntilItsLastHolderLeaves) {
  PagePool pool(2, 2);
  const std::int32_t page = pool.allocate();
  pool.publish(page, "a");
  pool.share(page);
  pool.withdraw(page);
  pool.release(page);
  EXPECT_EQ(pool.in_use(), 1);
  pool.release(page);
  EXPECT_EQ(pool.in_use(), 0);
  EXPECT_EQ(pool.idle(), 0);
}

TEST(PagePool, LetsAPageReplaceItsIdleTwinButNotAHeldOne) {
  PagePool pool(3, 3);
  make_idle(pool, "a");
  const PrefixId prefix = pool.find("a")->prefix;
  const std::int32_t page = pool.allocate();
  EXPECT_EQ(pool.publish(page, "a"), prefix);
  EXPECT_EQ(pool.idle(), 0);
  EXPECT_EQ(pool.publish(pool.allocate(), "a"), prefix);
  EXPECT_EQ(pool.find("a")->page, page);
}

}  // namespace
}  // namespace tailrace
