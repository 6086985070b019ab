// The oldest C++ library that torch runs on lacks these, so the module has its own.
#include <new>
#include <sstream>

template class std::basic_stringbuf<char>;
template class std::basic_ostringstream<char>;
template class std::basic_stringstream<char>;

// NOLINTNEXTLINE(misc-use-internal-linkage): GCC's containers call this
[[noreturn]] void throw_bad_length() asm("_ZSt28__throw_bad_array_new_lengthv");

void throw_bad_length() { throw std::bad_array_new_length(); }
