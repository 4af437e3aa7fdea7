// Package workers runs short jobs on goroutines that have just finished another.
//
// A new goroutine has a small stack, which the runtime copies each time that it doubles.
// On the way into a system call or JSON, that costs more than the job itself.
package workers

import (
	"slices"
	"sync"
	"time"
)

// A goroutine waits one to two of these for another job.
const idleFor = 50 * time.Millisecond

// A Pool holds the idle goroutines. The zero value is ready to use, and a nil one keeps none.
type Pool struct {
	mu     sync.Mutex
	idle   []chan func() // The newest is last.
	unused int           // This many of the oldest have had no job since the timer was set.
	expiry *time.Timer
	armed  bool
	closed bool
}

// Go runs job concurrently, as a go statement does. It never waits.
func (p *Pool) Go(job func()) {
	if p == nil {
		go job()
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		go p.work(job)
		return
	}
	newest := len(p.idle) - 1
	p.idle[newest] <- job
	p.idle, p.unused = p.idle[:newest], min(p.unused, newest)
}

func (p *Pool) work(job func()) {
	jobs := make(chan func(), 1)
	for job != nil {
		job()
		job = p.await(jobs)
	}
}

// await returns the next job, or nil if the goroutine should end.
func (p *Pool) await(jobs chan func()) func() {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return nil
	}
	p.idle = append(p.idle, jobs)
	if !p.armed {
		p.arm()
	}
	p.mu.Unlock()
	return <-jobs
}

func (p *Pool) arm() {
	p.armed, p.unused = true, len(p.idle)
	if p.expiry == nil {
		p.expiry = time.AfterFunc(idleFor, p.expire)
	} else {
		p.expiry.Reset(idleFor)
	}
}

func (p *Pool) expire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dismiss(p.unused)
	p.armed = false
	if len(p.idle) > 0 {
		p.arm()
	}
}

// dismiss ends the n goroutines that have been idle longest.
func (p *Pool) dismiss(n int) {
	for _, jobs := range p.idle[:n] {
		close(jobs)
	}
	p.idle, p.unused = slices.Delete(p.idle, 0, n), 0
}

// Close ends the idle goroutines, and has the others end with their jobs. Go still works.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.dismiss(len(p.idle))
}
