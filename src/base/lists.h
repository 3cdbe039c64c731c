#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/shape.h"

// Short lists, such as dimensions and labels. Every search here is linear.
namespace shardwise {

// Where `item` first stands, or the list's size if it is missing.
template <class T>
int64_t index_of(const std::vector<T>& list, const T& item) {
  return std::find(list.begin(), list.end(), item) - list.begin();
}

// The index in `list` of each of `items`: for (7, 5, 9) and (9, 7), that is (2, 0).
inline Ints indices_of(const Ints& list, Ints items) {
  for (int64_t& item : items) item = index_of(list, item);
  return items;
}

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (!contains(list, item)) list.push_back(item);
}

template <class T>
void append(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second,
                      const std::vector<T>& third = {}) {
  append(first, second);
  append(first, third);
  return first;
}

// `list`, and then what `others` has besides.
template <class T>
std::vector<T> united(std::vector<T> list, const std::vector<T>& others) {
  for (const T& item : others) add_once(list, item);
  return list;
}

// Those of `items` that are in `others`, in their own order.
inline Ints among(Ints items, const Ints& others) {
  std::erase_if(items, [&](int64_t item) { return !contains(others, item); });
  return items;
}

// Those that are not.
inline Ints not_among(Ints items, const Ints& others) {
  std::erase_if(items, [&](int64_t item) { return contains(others, item); });
  return items;
}

}  // namespace shardwise
