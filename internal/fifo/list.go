package fifo

// A List is a queue that an element can also leave from the middle. Its elements
// bring their own nodes, so it never allocates. The zero value is empty.
type List[T any] struct{ front, back *Node[T] }

// A Node is an element's place in at most one [List].
type Node[T any] struct {
	Value      T
	prev, next *Node[T]
	list       *List[T]
}

// Front returns the oldest node, or nil if the list is empty.
func (l *List[T]) Front() *Node[T] { return l.front }

// Back returns the newest node, or nil if the list is empty.
func (l *List[T]) Back() *Node[T] { return l.back }

// Push appends n, after taking it off any list that it is on.
func (l *List[T]) Push(n *Node[T]) {
	n.Remove()
	n.list, n.prev = l, l.back
	if l.back == nil {
		l.front = n
	} else {
		l.back.next = n
	}
	l.back = n
}

// Next returns the node after n, or nil if n is the last.
func (n *Node[T]) Next() *Node[T] { return n.next }

// Listed reports whether n is on a list.
func (n *Node[T]) Listed() bool { return n.list != nil }

// Remove takes n off its list, if it is on one.
func (n *Node[T]) Remove() {
	l := n.list
	if l == nil {
		return
	}
	if n.prev == nil {
		l.front = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.back = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.list, n.prev, n.next = nil, nil, nil
}
