// Package due is how the layers of a connection ask its engine for work.
//
// A layer never wakes a goroutine, starts one or sets a timer. It marks the work
// in the connection's [Set], and the engine does all that is marked before it
// unlocks or waits. So a change cannot be made and its consequence forgotten.
package due
