//go:build !linux

package cpu

func recruit(l *loop, count int) {
	for range count {
		go l.work(false)
	}
}
