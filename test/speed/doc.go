// Package speed has the benchmarks behind docs/performance.md. They show what the
// library adds to verbs and to TCP, and that a message allocates nothing.
package speed
