// Package fifo has queues that cost little while they are idle, and stop
// allocating once they have grown.
package fifo

// A Queue is a ring that grows to its high-water mark. The zero value is empty.
// Pointers into it last until the next Add or Pop.
type Queue[T any] struct {
	ring    []T // its length is a power of two
	head, n int
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return q.n }

// At returns the element that has i older ones.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

// Front returns the oldest element.
func (q *Queue[T]) Front() *T { return q.At(0) }

// Back returns the newest element.
func (q *Queue[T]) Back() *T { return q.At(q.n - 1) }

// Add appends a zero element and returns it.
func (q *Queue[T]) Add() *T {
	if q.n == len(q.ring) {
		q.grow()
	}
	q.n++
	return q.Back()
}

// Push appends v.
func (q *Queue[T]) Push(v T) { *q.Add() = v }

// Pop removes the oldest element and returns it.
func (q *Queue[T]) Pop() (v T) {
	first := q.Front()
	v, *first = *first, v
	q.head++
	q.n--
	return v
}

// Drop is Pop for a caller that has read what it needs, which spares a large element a copy.
func (q *Queue[T]) Drop() {
	var zero T
	*q.Front() = zero
	q.head++
	q.n--
}

func (q *Queue[T]) grow() {
	ring := make([]T, max(2*q.n, 2))
	for i := range q.n {
		ring[i] = *q.At(i)
	}
	q.ring, q.head = ring, 0
}
