#include "layers/cache_layout.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

namespace tailrace {
namespace {

using testing::ElementsAre;

testing::Matcher<PagedLayer> is_placed(int layer, int column, int window, int group) {
  using testing::Field;
  return testing::AllOf(Field(&PagedLayer::layer, layer), Field(&PagedLayer::column, column),
                        Field(&PagedLayer::window, window), Field(&PagedLayer::group, group));
}

TEST(CacheLayout, GivesLayersThatAreAlikeOneTable) {
  for (const int window : {0, 4096}) {
    const CacheLayout layout(std::vector(3, window));
    EXPECT_EQ(layout.layers_per_page, 3);
    EXPECT_THAT(layout.group_windows, ElementsAre(window));
    EXPECT_THAT(layout.table_windows, ElementsAre(window));
    EXPECT_THAT(layout.layers,
                ElementsAre(is_placed(0, 1, window, 0), is_placed(1, 1, window, 0), is_placed(2, 1, window, 0)));
  }
}

TEST(CacheLayout, GivesALargerGroupSeveralTables) {
  const CacheLayout layout(std::vector<int>{512, 512, 0, 512, 512, 0});
  EXPECT_EQ(layout.layers_per_page, 2);
  EXPECT_THAT(layout.group_windows, ElementsAre(0, 512));
  EXPECT_THAT(layout.table_windows, ElementsAre(0, 512, 512));
  EXPECT_THAT(layout.layers, ElementsAre(is_placed(0, 2, 512, 1), is_placed(1, 2, 512, 1), is_placed(0, 1, 0, 0),
                                         is_placed(0, 3, 512, 1), is_placed(1, 3, 512, 1), is_placed(1, 1, 0, 0)));
}

TEST(CacheLayout, GivesEachLayerATableWhenGroupsShareNoFactor) {
  const CacheLayout layout(std::vector<int>{300, 0, 64, 0, 300, 300});
  EXPECT_EQ(layout.layers_per_page, 1);
  EXPECT_THAT(layout.group_windows, ElementsAre(0, 64, 300));
  EXPECT_THAT(layout.table_windows, ElementsAre(0, 0, 64, 300, 300, 300));
  EXPECT_THAT(layout.layers, ElementsAre(is_placed(0, 4, 300, 2), is_placed(0, 1, 0, 0), is_placed(0, 3, 64, 1),
                                         is_placed(0, 2, 0, 0), is_placed(0, 5, 300, 2), is_placed(0, 6, 300, 2)));
}

TEST(CacheLayout, LeavesPartOfAQuantizedPageUnusedWhereThatTakesLess) {
  std::vector windows(28, 0);
  std::fill_n(windows.begin(), 5, 512);
  const CacheLayout layout(windows, 8);
  EXPECT_EQ(layout.layers_per_page, 8);
  EXPECT_THAT(layout.table_windows, ElementsAre(0, 0, 0, 512));
}

TEST(CacheLayout, MakesAQuantizedCacheSmallerForAnyMixOfLayers) {
  for (int layers = 16; layers <= 96; ++layers) {
    for (int windowed = 0; windowed <= layers; ++windowed) {
      std::vector windows(layers, 0);
      std::fill_n(windows.begin(), windowed, 512);
      for (const int bits : {4, 8}) {
        const CacheLayout layout(windows, bits);
        ASSERT_LT(std::ssize(layout.table_windows) * (layout.layers_per_page * bits + 16), layers * 16)
            << windowed << " of " << layers;
      }
    }
  }
}

}  // namespace
}  // namespace tailrace
