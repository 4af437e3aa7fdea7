package shm

import (
	"sync"

	"golang.org/x/sys/unix"
)

// A spareDescriptor is kept while the process has links. A peer moves to a large ring without
// asking, and its file needs a descriptor for a moment. Without a spare, a process that has run
// out could not read on, and so might never finish with a connection and free one.
type spareDescriptor struct {
	mu    sync.Mutex
	links int
	held  socket
}

var spare = spareDescriptor{held: -1}

func (d *spareDescriptor) addLinks(n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.links += n
	if d.links == 0 {
		d.release()
	} else {
		d.acquire()
	}
}

// lendTo frees the descriptor while use runs. Another thread may take it first, so use can still fail.
func (d *spareDescriptor) lendTo(use func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.release()
	defer d.acquire()
	return use()
}

func (d *spareDescriptor) acquire() {
	if d.held < 0 {
		d.held, _ = newSocket(unix.SOCK_DGRAM) // The next link or loan tries again.
	}
}

func (d *spareDescriptor) release() {
	d.held.close()
	d.held = -1
}
